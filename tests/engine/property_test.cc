// Random models, losses, batches and layouts against plain LibTorch, in double precision.
//
// PIPEWRIGHT_CASES sets how many are compared, and PIPEWRIGHT_FIRST_SEED where they start.
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <map>

#include "tests/engine/random_model.h"

namespace pipewright::testing {
namespace {

struct Outcome {
  std::string mismatch;
  // Why the case was not compared.
  std::string set_aside;
  bool is_warned_of = false;
};

constexpr uint64_t kMostFailures = 4;
// Documented refusals that a random model can run into.
constexpr const char* kRefusals[] = {"more than the model can fill", "through a detached alias", "broadcast",
                                     "depends on no parameter"};

Outcome compare(const RandomCase& test) {
  const Warnings warnings;
  Twins twins([&] { return test.make_subject(); }, test.config());
  const auto options = torch::optim::SGDOptions(0.1).weight_decay(0.1).momentum(0.5);
  torch::optim::SGD ours(twins.spread.module->parameters(), options);
  torch::optim::SGD theirs(twins.plain.module->parameters(), options);
  std::string mismatch;
  for (int step = 0; step < std::ssize(test.rows); ++step) {
    const Batch batch = test.make_batch(step);
    at::Tensor expected;
    try {
      expected = twins.plain.loss(batch);
      expected.backward();
    } catch (const c10::Error&) {
      return {.set_aside = "not valid in plain LibTorch"};
    }
    try {
      for (int call = 0; call < test.calls; ++call) {
        const Batch own = slice_batch(slice_batch(batch, Slice(call, test.calls)), twins.model.replica_slice());
        const double loss =
            twins.model.train_step(own, twins.spread.loss, {.accumulate = call + 1 < test.calls}).loss();
        if (test.calls == 1) mismatch += difference({{"loss", at::scalar_tensor(loss)}}, {{"loss", expected}});
      }
    } catch (const Error& error) {
      const auto* refusal =
          std::ranges::find_if(kRefusals, [&](const char* text) { return absl::StrContains(error.what(), text); });
      return refusal == std::end(kRefusals) ? Outcome{error.what()}
                                            : Outcome{.set_aside = absl::StrCat("refused: ", *refusal)};
    }
    if (const int count = warnings.count("whole batch"); count > 0) {
      const bool is_fair = count == 1 && test.may_differ(World::join().size());
      return {is_fair ? "" : "a warning that is not called for: " + warnings.first("whole batch"), "", true};
    }
    mismatch += difference(twins.model.gather_gradients(), gradients_of(*twins.plain.module));
    twins.model.update(ours);
    theirs.step();
    theirs.zero_grad();
  }
  mismatch += difference(twins.model.gather_state(), state_of(*twins.plain.module));
  return {std::ranges::max(World::join().all_gather(mismatch))};
}

// Takes the first simpler case that still fails, until there is none.
RandomCase shrink(RandomCase failing, const std::function<bool(const RandomCase&)>& fails) {
  while (true) {
    const std::vector<RandomCase> simpler = failing.simpler();
    const auto found = std::ranges::find_if(simpler, fails);
    if (found == simpler.end()) return failing;
    failing = *found;
  }
}

uint64_t from_environment(const char* name, uint64_t otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stoull(text);
}

TEST(Property, RandomModelsTrainAsInOneProcess) {
  const World world = World::join();
  const uint64_t cases = from_environment("PIPEWRIGHT_CASES", 300);
  std::map<std::string, uint64_t> counts;
  uint64_t tried = 0;
  for (uint64_t seed = from_environment("PIPEWRIGHT_FIRST_SEED", 0); counts["compared"] < cases; ++seed) {
    ASSERT_LT(tried++, 2 * cases + 20) << "too many cases are set aside";
    const RandomCase test = RandomCase::from_seed(seed, world.size());
    Outcome outcome;
    ASSERT_NO_THROW(outcome = compare(test)) << test.to_string();
    ++counts[outcome.set_aside.empty() ? "compared" : outcome.set_aside];
    if (outcome.is_warned_of) ++counts["compared, and warned of"];
    if (outcome.mismatch.empty()) continue;
    // A failure that has ended the job cannot be shrunk.
    if (world.rank() == 0) std::cerr << outcome.mismatch << "\n" << test.to_string();
    const RandomCase small = shrink(test, [](const RandomCase& c) { return !compare(c).mismatch.empty(); });
    const std::string mismatch = compare(small).mismatch;
    if (world.rank() == 0) ADD_FAILURE() << mismatch << "\n" << small.to_string();
    ASSERT_LT(++counts["failed"], kMostFailures);
  }
  if (world.rank() == 0) std::cout << absl::StrJoin(counts, "\n", absl::PairFormatter(": ")) << '\n';
}

TEST(Property, AFailureShrinksToItsCause) {
  const auto is_tanh = [](const Statement& statement) { return name_of(statement) == "tanh"; };
  const auto fails = [&](const RandomCase& c) {
    return c.microbatches > 1 && std::ranges::any_of(c.statements, is_tanh);
  };
  uint64_t seed = 0;
  while (!fails(RandomCase::from_seed(seed, 4))) ++seed;
  const RandomCase small = shrink(RandomCase::from_seed(seed, 4), fails);
  EXPECT_EQ(small.statements.size(), 1);
  EXPECT_EQ(small.config(), "ddp=true,timeout_seconds=60,partitions=1,microbatches=2");
  EXPECT_THAT(small.rows, ::testing::ElementsAre(1));
}

}  // namespace
}  // namespace pipewright::testing
