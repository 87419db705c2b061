// A user's program, for the tests to launch. It can be told to fail on one rank, in one phase.
#include <ATen/record_function.h>
#include <absl/flags/flag.h>
#include <absl/flags/parse.h>
#include <absl/time/clock.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "pipewright/pipewright.h"

ABSL_FLAG(std::string, config, "microbatches=4", "");
ABSL_FLAG(int, steps, 4, "");
ABSL_FLAG(int, rows, 16, "");
ABSL_FLAG(int, width, 16, "");
ABSL_FLAG(std::string, folder, "", "for checkpoints");
ABSL_FLAG(int, spawn, 0, "ranks to start from this process");
ABSL_FLAG(int, victim, -1, "the rank that fails");
ABSL_FLAG(std::string, phase, "", "start, rendezvous, planning, forward, backward, reducing, saving, logging or any");
ABSL_FLAG(std::string, fault, "", "kill, freeze, throw, sleep, or a shell command");
ABSL_FLAG(int, delay_ms, 0, "for the phase `any`");
ABSL_FLAG(int, faulty_starts, 1000, "");

namespace {

std::string stage = "start";  // where the main thread is
bool is_victim = false;

int variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name)) return std::stoi(value);
  }
  return 0;
}

void strike() {
  if (!std::exchange(is_victim, false)) return;
  absl::PrintF("fault at %.3f\n", absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  const std::string fault = absl::GetFlag(FLAGS_fault);
  if (fault == "throw") throw std::runtime_error("the logger is out of ink");
  if (fault == "sleep") return absl::SleepFor(absl::Seconds(6));
  if (fault == "kill" || fault == "freeze") {
    kill(getpid(), fault == "kill" ? SIGKILL : SIGSTOP);
  } else {
    ABSL_CHECK_EQ(std::system(fault.c_str()), 0);  // NOLINT(bugprone-command-processor)
  }
}

void strike_in(std::string_view phase) {
  if (absl::GetFlag(FLAGS_phase) == phase) strike();
}

// Inside the engine, where no code of the program runs, an exception is one that nothing catches.
void strike_uncaught_in(std::string_view phase) noexcept {
  try {
    strike_in(phase);
  } catch (...) {
    std::terminate();
  }
}

void strike_later_in(const char* phase, absl::Duration delay) {
  std::thread([=] {
    absl::SleepFor(delay);
    strike_uncaught_in(phase);
  }).detach();
}

std::unique_ptr<at::ObserverContext> on_operator(const at::RecordFunction& function) {
  const std::string_view name = function.name();
  if (stage == "planning" && name == "gloo:broadcast") strike_uncaught_in("planning");
  if (stage == "saving" && name == "gloo:broadcast") strike_uncaught_in("saving");
  if (stage == "backward" && name == "gloo:all_reduce") strike_uncaught_in("reducing");
  return nullptr;
}

struct Identity : torch::autograd::Function<Identity> {
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& x) {
    if (stage == "step") strike_in("forward");
    return x.clone();
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 torch::autograd::variable_list gradients) {
    stage = "backward";
    strike_in("backward");
    return gradients;
  }
};

// Recording sees it as one operator, so its code runs only in the real forward and backward.
TORCH_LIBRARY(trainer, library) {
  library.def("identity(Tensor x) -> Tensor");
  library.impl("identity",
               torch::dispatch(c10::DispatchKey::Autograd, [](const at::Tensor& x) { return Identity::apply(x); }));
  library.impl("identity", torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                                           [](const at::Tensor& x) { return x.clone(); }));
}

void train(const pw::World& world) {
  const int64_t width = absl::GetFlag(FLAGS_width);
  torch::manual_seed(0);
  torch::nn::ModuleList layers;
  for (int i = 0; i < 8; ++i) layers->push_back(torch::nn::Linear(width, width));
  torch::optim::AdamW optimizer(layers->parameters(), 0.01);
  pw::DistributedModel model(world, layers.ptr(), pw::parse_config(absl::GetFlag(FLAGS_config)));
  const auto identity =
      c10::Dispatcher::singleton().findSchemaOrThrow("trainer::identity", "").typed<at::Tensor(const at::Tensor&)>();
  const auto loss = [&](at::Tensor x) {
    for (const auto& layer : *layers)
      x = x + at::dropout(identity.call(layer->as<torch::nn::Linear>()->forward(x)), 0.1, true).tanh();
    return x.square().mean();
  };
  const auto batch = [&] { return model.replica_slice()(at::randn({absl::GetFlag(FLAGS_rows), width})); };

  const std::string folder = absl::GetFlag(FLAGS_folder);
  const std::optional<pw::Resumed> resumed = folder.empty() ? std::nullopt : model.resume(folder, {optimizer});
  stage = "planning";
  if (!resumed) model.prepare(batch(), loss, {optimizer});
  strike_later_in("any", absl::Milliseconds(absl::GetFlag(FLAGS_delay_ms)));
  for (int step = resumed ? std::stoi(resumed->user_data[0]) : 0; step < absl::GetFlag(FLAGS_steps); ++step) {
    stage = step > 0 ? "step" : "first step";
    const double value = model.train_step(batch(), loss).loss();
    stage = "update";
    model.update(optimizer);
    if (step > 0) strike_in("logging");
    if (world.rank() == 0) absl::PrintF("step %d loss %.6f\n", step, value);
    stage = "saving";
    if (!folder.empty()) model.save_checkpoint(folder, {optimizer}, {absl::StrCat(step + 1)});
  }
}

}  // namespace

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (const int ranks = absl::GetFlag(FLAGS_spawn)) {
    std::thread([] {
      torch::randn({512, 512}, at::requires_grad()).matmul(at::ones({512, 512})).sum().backward();
    }).join();
    pw::launch({.ranks = ranks, .command = {"/proc/self/exe"}});
    return 0;
  }

  const int rank = variable({"PIPEWRIGHT_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"});
  const int victim = absl::GetFlag(FLAGS_victim);
  is_victim = rank == victim &&
              variable({"PIPEWRIGHT_RESTARTS", "TORCHELASTIC_RESTART_COUNT"}) < absl::GetFlag(FLAGS_faulty_starts);
  absl::PrintF("pid %d\n", getpid());
  if (is_victim) at::addGlobalCallback(at::RecordFunctionCallback(on_operator));
  strike_in("start");
  // Another rank holds the rendezvous up.
  if (absl::GetFlag(FLAGS_phase) == "rendezvous" && rank == (victim == 1 ? 2 : 1)) absl::SleepFor(absl::Seconds(60));
  strike_later_in("rendezvous", absl::Seconds(2));
  train(pw::World::join());
}
