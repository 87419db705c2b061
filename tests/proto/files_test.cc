#include "proto/files.h"

#include <absl/strings/str_replace.h>
#include <gmock/gmock.h>
#include <google/protobuf/util/message_differencer.h>

#include "pipewright/error.h"
#include "proto/file_bytes.h"
#include "tests/cli/scratch.h"

namespace pipewright::proto {
namespace {

using google::protobuf::util::MessageDifferencer;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::string_view kPlan = R"(format: 1
partitions: 2 replicas: 1 pipeline: INTERLEAVED microbatches: 4 active_microbatches: 3
stages { partition: 0 forward_seconds: 0.5 bytes { kept: 10 } }
stages { partition: 1 }
links { from: 0 to: 1 }
parameters { names: "a.weight" stages: [0, 1] }
memory {} memory {}
)";

constexpr std::string_view kTrace = R"(format: 1
parameters { names: "a.weight" bytes: 16 }
values {} values {}
operators { outputs: 0 uses { parameter: 0 ordinal: 2 } forward_seconds: 0.5 }
operators { inputs: 0 outputs: 1 uses { ordinal: 5 } }
)";

struct Edit {
  std::string_view from;
  std::string_view to;
  std::string_view complaint;
};

class Files : public testing::Test {
 protected:
  template <class Load>
  void expect_refusal(Load load, const std::string& file, std::string_view complaint) {
    EXPECT_THAT([&] { load(file); }, ThrowsMessage<Error>(AllOf(HasSubstr(file), HasSubstr(complaint))));
  }

  template <class Load>
  void expect_refusals(Load load, std::string_view text, std::initializer_list<Edit> edits) {
    for (const auto& [from, to, complaint] : edits) {
      expect_refusal(load, scratch_.write("edited", absl::StrReplaceAll(text, {{from, to}})), complaint);
    }
  }

  cli::Scratch scratch_;
  Plan plan_ = load_plan(scratch_.write("plan", kPlan));
  Trace trace_ = load_trace(scratch_.write("trace", kTrace));
};

TEST_F(Files, ReadsBackEveryFormat) {
  for (const char* name : {"a.pb", "a.json", "a.txtpb"}) {
    save(plan_, scratch_.path(name));
    EXPECT_TRUE(MessageDifferencer::Equals(load_plan(scratch_.path(name)), plan_)) << name;
    save(trace_, scratch_.path(name));
    EXPECT_TRUE(MessageDifferencer::Equals(load_trace(scratch_.path(name)), trace_)) << name;
  }
  EXPECT_EQ(scratch_.read("a.pb"), trace_.SerializeAsString());
  EXPECT_EQ(scratch_.read("a.json").front(), '{');
}

TEST_F(Files, ReadsWhatWindowsEditorsSave) {
  const std::string text = "\uFEFF" + absl::StrReplaceAll(kPlan, {{"\n", "\r\n"}});
  EXPECT_TRUE(MessageDifferencer::Equals(load_plan(scratch_.write("windows", text)), plan_));
}

TEST_F(Files, NamesTheFaultInAPlan) {
  expect_refusals(load_plan, kPlan,
                  {{"format: 1", "", "not a plan"},
                   {"format: 1", "format: 2 novelty: 3", "has format 2"},
                   {"links {", "lynx {", "edited:5: "},
                   {"partitions: 2", "partitions: 0", "partitions must be 1 or more"},
                   {"microbatches: 3", "microbatches: 0", "active_microbatches must be"},
                   {"microbatches: 4", "microbatches: 2000000000", "too many"},
                   {"INTERLEAVED", "AUTO", "pipeline must be"},
                   {"INTERLEAVED", "9", "pipeline must be"},
                   {"partition: 1", "partition: 2", "stages[1].partition is 2"},
                   {"partition: 1", "partition: 0", "partition 1 has no stage"},
                   {"0.5", "nan", "stages[0].forward_seconds"},
                   {"kept: 10", "kept: -1", "stages[0].bytes.kept"},
                   {"kept: 10", "kept: 4000000000000000000", "add up"},
                   {"to: 1", "to: 0", "later stages only"},
                   {"to: 1", "to: 2", "links[0].to is 2"},
                   {"to: 1", "to: 1 } links { to: 1", "repeats the link"},
                   {"[0, 1]", "[]", "parameters[0] has no stage"},
                   {"[0, 1]", "[0, -1]", "parameters[0].stages is -1"},
                   {"{} memory {}", "{}", "memory needs one entry"}});
}

TEST_F(Files, NamesTheFaultInATrace) {
  expect_refusals(load_trace, kTrace,
                  {{"inputs: 0", "inputs: 1", "no earlier operator produces"},
                   {"inputs: 0", "inputs: 2", "operators[1].inputs is 2"},
                   {"outputs: 1", "outputs: 0", "a second time"},
                   {"parameter: 0", "parameter: 1", "uses.parameter is 1"},
                   {"ordinal: 5", "ordinal: 1", "must be 2 or more"},
                   {"ordinal: 5", "ordinal: 2000000000", "too large"},
                   {"0.5", "inf", "operators[0].forward_seconds"},
                   {"format: 1", "format: 1 microbatches: -1", "microbatches must be"},
                   {"format: 1", "format: 1 within_machine {}", "bytes_per_second"}});
}

TEST_F(Files, RefusesTheWrongFile) {
  expect_refusal(load_trace, scratch_.path("absent"), "No such file");
  expect_refusal(load_trace, scratch_.path(""), "Is a directory");
  expect_refusal(load_trace, scratch_.write("empty", ""), "not a trace");
  expect_refusal(load_trace, scratch_.path("plan"), "Is it a trace?");
  expect_refusal(load_trace, scratch_.write("plan.pb", plan_.SerializeAsString()), "a trace");
  expect_refusal(load_plan, scratch_.write("trace.pb", trace_.SerializeAsString()), "a plan");
  expect_refusal(load_trace, scratch_.write("cut.pb", trace_.SerializeAsString().substr(0, 9)), "whole");
}

TEST_F(Files, ReplacesAFileButNotALink) {
  std::filesystem::create_symlink(scratch_.path("plan"), scratch_.path("link"));
  write_file(scratch_.path("link"), "through");
  write_file(scratch_.path("trace"), "over");
  EXPECT_EQ(scratch_.read("plan"), "through");
  EXPECT_EQ(scratch_.read("trace"), "over");
  EXPECT_EQ(std::ranges::distance(std::filesystem::directory_iterator(scratch_.path(""))), 3);
  expect_refusal([](const std::string& file) { write_file(file, ""); }, scratch_.path("absent/file"), "cannot write");
}

}  // namespace
}  // namespace pipewright::proto
