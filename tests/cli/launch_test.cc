#include <absl/strings/match.h>
#include <gmock/gmock.h>

#include <csignal>

#include "tests/cli/running_command.h"

namespace pipewright::cli {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::SizeIs;
using testing::UnorderedElementsAre;

std::vector<std::string> two_shells(const std::string& script) {
  return {"launch", "-n", "2", "--", "sh", "-c", script};
}

// Prints the ids of the rank and of a child of its own, a line each.
const std::string kStartChild = "sleep 100 & echo $$; echo $!; ";

void expect_gone(const std::vector<std::string>& ids) {
  for (const std::string& id : ids) {
    EXPECT_TRUE(eventually([&] {
      std::string stat;
      return !std::getline(std::ifstream("/proc/" + id + "/stat"), stat) || absl::StrContains(stat, ") Z ");
    })) << "process "
        << id << " is still running";
  }
}

TEST(Launch, TellsEachRankWhereItIs) {
  const Outcome outcome =
      pipewright(two_shells("echo $PIPEWRIGHT_RANK/$PIPEWRIGHT_SIZE $PIPEWRIGHT_LOCAL_RANK/$PIPEWRIGHT_LOCAL_SIZE"));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(lines(outcome.out), UnorderedElementsAre("0/2 0/2", "1/2 1/2"));
  EXPECT_EQ(outcome.err, "");
}

TEST(Launch, TheInnermostLauncherWins) {
  const Outcome outcome =
      pipewright({"launch", "-n", "1", PIPEWRIGHT_COMMAND, "launch", "-n=2", "printenv", "PIPEWRIGHT_RANK"});
  EXPECT_THAT(lines(outcome.out), UnorderedElementsAre("0", "1"));
}

TEST(Launch, PassesArgumentsUntouched) {
  EXPECT_EQ(pipewright({"launch", "-n", "1", "--", "printf", "[%s]", "--help", "a b", "$HOME;", ""}).out,
            "[--help][a b][$HOME;][]");
}

TEST(Launch, TheStoreListensOnLoopbackAlone) {
  const std::string listeners =
      R"sh(cat /proc/net/tcp* | grep -E "^ *[0-9]+: [0-9A-F]+:$(printf %04X $PIPEWRIGHT_STORE_PORT) [0:]+ 0A")sh";
  EXPECT_THAT(lines(pipewright({"launch", "-n", "1", "sh", "-c", listeners}).out),
              ElementsAre(HasSubstr(" 0100007F:")));
}

TEST(Launch, NamesTheFirstFailureAndEndsRanksThatIgnoreSigterm) {
  const Outcome outcome =
      pipewright(two_shells("trap '' TERM; " + kStartChild + "[ $PIPEWRIGHT_RANK = 1 ] && exit 7; wait"));
  EXPECT_EQ(outcome.status, 7);
  EXPECT_THAT(outcome.err,
              testing::MatchesRegex("pipewright: rank 1 on [^ ]+ failed first: it exited with status 7.\n"));
  EXPECT_THAT(lines(outcome.out), SizeIs(4));
  expect_gone(lines(outcome.out));
}

TEST(Launch, LetsTheOthersFinishAfterARankIsKilled) {
  const Outcome outcome =
      pipewright(two_shells("[ $PIPEWRIGHT_RANK = 0 ] && kill -KILL $$; sleep 1; echo saved; exit 1"));
  EXPECT_EQ(outcome.status, 128 + SIGKILL);
  EXPECT_EQ(outcome.out, "saved\n");
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("rank 0 on"), HasSubstr("it was ended by signal 9")));
}

TEST(Launch, PassesSignalsOn) {
  for (const int signal : {SIGINT, SIGTERM}) {
    RunningCommand job(two_shells(absl::StrCat("trap 'echo caught; exit' ", signal, "; sleep 100 & echo ready; wait")));
    ASSERT_TRUE(eventually([&] { return lines(job.out()).size() == 2; }));
    job.send(signal);
    const Outcome outcome = job.finish();
    EXPECT_EQ(outcome.status, 128 + signal);
    EXPECT_THAT(lines(outcome.out), ElementsAre("ready", "ready", "caught", "caught"));
  }
}

TEST(Launch, AllowsTheGraceAfterASignalAndDoesNotRestart) {
  RunningCommand job({"launch", "-n=1", "--grace-seconds=2", "--max-restarts=3", "sh", "-c",
                      "trap 'sleep 1; echo saved; sleep 100' TERM; echo ready; while :; do sleep 0.1; done"});
  ASSERT_TRUE(eventually([&] { return !job.out().empty(); }));
  job.send(SIGTERM);
  EXPECT_THAT(lines(job.finish().out), ElementsAre("ready", "saved"));
}

TEST(Launch, RestartsAndEndsWithTheLastStderrOfTheRankThatFailed) {
  const Outcome outcome = pipewright(
      {"launch", "-n=1", "--max-restarts=2", "sh", "-c", "seq 100 >&2; echo start $PIPEWRIGHT_RESTARTS >&2; exit 3"});
  EXPECT_EQ(outcome.status, 3);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("restart 2 of 2"), HasSubstr("The end of its stderr:\n87\n"),
                                 testing::EndsWith("100\nstart 2\n")));
}

TEST(Launch, TheTerminalCannotStopARank) {
  EXPECT_EQ(pipewright(two_shells("sh -c 'kill -TTIN 0; kill -TTOU 0'; echo awake")).out, "awake\nawake\n");
}

TEST(Launch, LeavesNoProcessWhenItIsKilled) {
  // timeout(1) moves itself and its child to a process group of their own.
  for (const bool wrapped : {false, true}) {
    std::vector<std::string> arguments = two_shells(kStartChild + "wait");
    if (wrapped) arguments.insert(arguments.begin() + 4, {"timeout", "100"});
    RunningCommand job(arguments);
    ASSERT_TRUE(eventually([&] { return lines(job.out()).size() == 4; }));
    job.send(SIGKILL);
    expect_gone(lines(job.finish().out));
  }
}

TEST(Launch, LeavesNoProcessAfterASuccess) {
  const Outcome outcome = pipewright(two_shells(kStartChild));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(lines(outcome.out), SizeIs(4));
  expect_gone(lines(outcome.out));
}

TEST(CommandLine, AMistakeIsOneLine) {
  const std::pair<std::vector<std::string>, const char*> mistakes[] = {
      {{"launch", "-n", "4", "--", "./no-such-program"}, "cannot start ./no-such-program: No such file"},
      {{"launch", "-n", "0", "true"}, "from 1 to"},
      {{"launch", "-n", "two", "true"}, "-n cannot be \"two\""},
      {{"launch", "-n"}, "-n needs a value"},
      {{"launch", "-n", "2"}, "and a program"},
      {{"launch", "-n=2", "--nodes=2", "true"}, "need a rendezvous as HOST:PORT"},
      {{"launch", "-n=2", "--nodes=2", "--node-rank=2", "true"}, "node rank must be from 0 to 1"},
      {{"launch", "-n=2", "--nodes=2", "--rendezvous=127.0.0.1:1", "--interface=none0", "true"}, "lo at 127.0.0.1"},
      {{"launch", "--steps", "2"}, "launch has no flag --steps"},
      {{"train", "--batchsize", "2"}, "Did you mean --batch-size?"},
      {{"lunch"}, "Did you mean launch?"},
  };
  for (const auto& [arguments, message] : mistakes) {
    const Outcome outcome = pipewright(arguments);
    EXPECT_EQ(outcome.status, 1) << message;
    EXPECT_THAT(lines(outcome.err), ElementsAre(HasSubstr(message)));
  }
}

TEST(CommandLine, HelpListsCommandsAndTheirFlags) {
  EXPECT_THAT(pipewright({"--help"}).out, AllOf(HasSubstr("launch"), HasSubstr("train")));
  EXPECT_THAT(pipewright({"train", "--help"}).out, AllOf(HasSubstr("--sequence-length N"), HasSubstr("gpt2-tiny")));
}

}  // namespace
}  // namespace pipewright::cli
