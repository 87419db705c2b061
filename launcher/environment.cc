#include "launcher/environment.h"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "pipewright/error.h"
#include "proto/limits.h"

namespace pipewright {
namespace {

std::string value_of(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool is_set(const char* name) { return !value_of(name).empty(); }

[[noreturn]] void refuse(const char* name, std::string_view wanted) {
  throw Error(absl::StrCat(name,
                           is_set(name)
                               ? absl::StrCat(" must be ", wanted, ", not \"", absl::CHexEscape(value_of(name)), "\"")
                               : " is not set, but the launcher's other variables are",
                           ". `pipewright env` shows which variables are obeyed."));
}

int number(const char* name, int least, int most) {
  if (int result = 0; absl::SimpleAtoi(value_of(name), &result) && least <= result && result <= most) return result;
  refuse(name, absl::StrCat("a number from ", least, " to ", most));
}

absl::Duration seconds(const char* name, double fallback) {
  if (is_set(name) && !(absl::SimpleAtod(value_of(name), &fallback) && fallback >= 1))
    refuse(name, "a number of seconds, 1 or more");
  return absl::Seconds(fallback);
}

Endpoint endpoint(const char* host, const char* port) {
  if (!is_set(host)) refuse(host, "");
  return {value_of(host), static_cast<uint16_t>(number(port, 1, UINT16_MAX))};
}

RankEnvironment ranks(const char* rank, const char* size) {
  const int count = number(size, 1, proto::kLargestJob);
  return {.rank = number(rank, 0, count - 1), .size = count};
}

RankEnvironment with_local(RankEnvironment found, const char* local_rank, int local_size) {
  found.local_size = local_size;
  found.local_rank = number(local_rank, 0, local_size - 1);
  return found;
}

RankEnvironment read_pipewright() {
  RankEnvironment found = ranks("PIPEWRIGHT_RANK", "PIPEWRIGHT_SIZE");
  found.rendezvous = endpoint("PIPEWRIGHT_STORE_HOST", "PIPEWRIGHT_STORE_PORT");
  found.launcher_serves_store = true;
  found.restarts = number("PIPEWRIGHT_RESTARTS", 0, INT32_MAX);
  return with_local(found, "PIPEWRIGHT_LOCAL_RANK", number("PIPEWRIGHT_LOCAL_SIZE", 1, found.size));
}

RankEnvironment read_torchrun() {
  RankEnvironment found = ranks("RANK", "WORLD_SIZE");
  found.rendezvous = endpoint("MASTER_ADDR", "MASTER_PORT");
  found.launcher_serves_store = value_of("TORCHELASTIC_USE_AGENT_STORE") == "True";
  // torchrun's run id is drawn on each machine unless one is given, so that cannot name the job.
  if (is_set("LOCAL_WORLD_SIZE")) return with_local(found, "LOCAL_RANK", number("LOCAL_WORLD_SIZE", 1, found.size));
  if (is_loopback(found.rendezvous->host)) return with_local(found, "LOCAL_RANK", found.size);
  found.local_rank = number("LOCAL_RANK", 0, found.size - 1);
  return found;
}

RankEnvironment read_open_mpi() {
  RankEnvironment found = ranks("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  found.job = value_of("PMIX_NAMESPACE") + value_of("OMPI_MCA_ess_base_jobid");
  return with_local(found, "OMPI_COMM_WORLD_LOCAL_RANK", number("OMPI_COMM_WORLD_LOCAL_SIZE", 1, found.size));
}

// SLURM_STEP_TASKS_PER_NODE reads like "4(x3),2".
int slurm_local_size(int size) {
  if (value_of("SLURM_STEP_NUM_NODES") == "1") return size;
  int node = number("SLURM_NODEID", 0, size - 1);
  const std::vector<std::string> runs = absl::StrSplit(value_of("SLURM_STEP_TASKS_PER_NODE"), ',');
  for (const std::string& run : runs) {
    int tasks = 0;
    int nodes = 1;
    const std::pair<std::string, std::string> counts = absl::StrSplit(absl::StripSuffix(run, ")"), "(x");
    const bool is_run =
        absl::SimpleAtoi(counts.first, &tasks) && (counts.second.empty() || absl::SimpleAtoi(counts.second, &nodes));
    if (!is_run || tasks < 1 || tasks > size || nodes < 1) break;
    node -= nodes;
    if (node < 0) return tasks;
  }
  refuse("SLURM_STEP_TASKS_PER_NODE", "a list such as 4(x3),2 that covers SLURM_NODEID");
}

RankEnvironment read_slurm() {
  RankEnvironment found = ranks("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");
  found.job = absl::StrCat(value_of("SLURM_JOB_ID"), ".", value_of("SLURM_STEP_ID"));
  return with_local(found, "SLURM_LOCALID", slurm_local_size(found.size));
}

RankEnvironment read_pmi() {
  if (!is_set("MPI_LOCALNRANKS") && is_set("SLURM_STEP_NUM_TASKS")) return read_slurm();
  RankEnvironment found = ranks("PMI_RANK", "PMI_SIZE");
  found = with_local(found, "MPI_LOCALRANKID", number("MPI_LOCALNRANKS", 1, found.size));
  // PMI names no job in the environment, but on one machine all its ranks have one parent.
  if (found.is_one_machine()) found.job = absl::StrCat(getppid());
  return found;
}

struct Convention {
  Launcher launcher;
  const char* name;
  std::vector<const char*> marks;
  RankEnvironment (*read)();
};

std::vector<Convention> conventions() {
  return {{Launcher::kPipewright, "pipewright launch", {"PIPEWRIGHT_RANK"}, read_pipewright},
          {Launcher::kTorchrun,
           "torchrun",
           {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"},
           read_torchrun},
          {Launcher::kOpenMpi,
           "Open MPI",
           {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
           read_open_mpi},
          {Launcher::kPmi, "PMI", {"PMI_RANK", "PMI_SIZE", "PMI_FD"}, read_pmi},
          {Launcher::kSlurm, "Slurm", {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"}, read_slurm}};
}

// Returns an empty string if that launcher started this process.
std::string why_ignored(const Convention& convention) {
  std::map<bool, std::vector<const char*>> by_set;
  for (const char* name : convention.marks) by_set[is_set(name)].push_back(name);
  if (by_set[true].empty()) return "not set";
  if (!by_set[false].empty())
    return absl::StrCat("ignored: there is ", absl::StrJoin(by_set[true], ", "), ", but no ",
                        absl::StrJoin(by_set[false], ", "));
  constexpr uint64_t kLastRealStep = 0xfffffff0;
  uint64_t step = 0;
  const bool is_shell = convention.launcher == Launcher::kSlurm &&
                        !(absl::SimpleAtoi(value_of("SLURM_STEP_ID"), &step) && step <= kLastRealStep);
  return is_shell ? "ignored: SLURM_STEP_ID is that of a batch script or a shell, not of srun" : "";
}

std::optional<Endpoint> given_rendezvous(const Convention& convention) {
  if (const auto given = Endpoint::parse(value_of("PIPEWRIGHT_RENDEZVOUS"))) return given;
  if (is_set("PIPEWRIGHT_RENDEZVOUS")) refuse("PIPEWRIGHT_RENDEZVOUS", "HOST:PORT");
  if (is_set("MASTER_ADDR") && is_set("MASTER_PORT")) return endpoint("MASTER_ADDR", "MASTER_PORT");
  throw Error(absl::StrCat(convention.name,
                           " has started ranks on several machines, and gives them no address to meet at. Set "
                           "PIPEWRIGHT_RENDEZVOUS=HOST:PORT for all, with rank 0's host and a free port",
                           convention.launcher == Launcher::kOpenMpi
                               ? ", as in `mpirun -x PIPEWRIGHT_RENDEZVOUS=node1:29400`."
                           : convention.launcher == Launcher::kSlurm
                               ? ". That host is `scontrol show hostnames $SLURM_JOB_NODELIST | head -1`."
                               : "."));
}

}  // namespace

std::optional<RankEnvironment> read_rank_environment() {
  for (const Convention& convention : conventions()) {
    if (!why_ignored(convention).empty()) continue;
    RankEnvironment found = convention.read();
    found.launcher = convention.launcher;
    if (!found.rendezvous && !found.is_one_machine()) found.rendezvous = given_rendezvous(convention);
    found.job += value_of("PIPEWRIGHT_JOB_ID");
    return found;
  }
  return std::nullopt;
}

std::string listening_address(const RankEnvironment& environment, const std::string& interface) {
  if (environment.is_one_machine()) return kLoopback;
  const Endpoint& rendezvous = environment.rendezvous.value();
  if (!environment.local_size && interface.empty() && leads_to_loopback(rendezvous)) return kLoopback;
  return own_address(rendezvous, interface);
}

std::vector<std::string> explain_environment() {
  std::vector<std::string> lines;
  const char* obeyed = nullptr;
  for (const Convention& convention : conventions()) {
    std::string verdict = why_ignored(convention);
    if (verdict.empty() && obeyed != nullptr) verdict = absl::StrCat("ignored: ", obeyed, " comes first");
    if (verdict.empty()) {
      obeyed = convention.name;
      verdict = "obeyed:";
      for (const char* name : convention.marks)
        absl::StrAppend(&verdict, " ", name, "=", absl::CHexEscape(value_of(name)));
    }
    lines.push_back(absl::StrFormat("%-19s%s", convention.name, verdict));
  }
  return lines;
}

void mention_inherited_tasks() {
  const std::pair<const char*, const char*> counts[] = {
      {"SLURM_NTASKS", "srun"}, {"PMI_SIZE", "srun or mpirun"}, {"WORLD_SIZE", "torchrun --no-python"}};
  for (const auto& [name, launcher] : counts) {
    if (int tasks = 0; absl::SimpleAtoi(value_of(name), &tasks) && tasks > 1) {
      absl::FPrintF(stderr,
                    "pipewright: %s=%d is inherited, but no launcher started this process, so it runs alone. To start "
                    "all tasks, run it with %s.\n",
                    name, tasks, launcher);
      return;
    }
  }
}

std::vector<std::string> child_environment(const RankEnvironment& rank, const std::string& interface) {
  std::map<std::string, std::string> variables{{"PIPEWRIGHT_RANK", absl::StrCat(rank.rank)},
                                               {"PIPEWRIGHT_SIZE", absl::StrCat(rank.size)},
                                               {"PIPEWRIGHT_LOCAL_RANK", absl::StrCat(rank.local_rank)},
                                               {"PIPEWRIGHT_LOCAL_SIZE", absl::StrCat(rank.local_size.value())},
                                               {"PIPEWRIGHT_STORE_HOST", rank.rendezvous.value().host},
                                               {"PIPEWRIGHT_STORE_PORT", absl::StrCat(rank.rendezvous.value().port)},
                                               {"PIPEWRIGHT_JOB_ID", rank.job},
                                               {"PIPEWRIGHT_RESTARTS", absl::StrCat(rank.restarts)},
                                               {"PIPEWRIGHT_INTERFACE", interface}};
  for (char** inherited = environ; *inherited != nullptr; ++inherited) {
    const std::pair<std::string, std::string> variable = absl::StrSplit(*inherited, absl::MaxSplits('=', 1));
    variables.insert(variable);
  }
  std::vector<std::string> entries;
  entries.reserve(variables.size());
  for (const auto& [name, value] : variables) entries.push_back(absl::StrCat(name, "=", value));
  return entries;
}

LaunchSettings read_launch_settings() {
  const std::string interfaces =
      value_of(is_set("PIPEWRIGHT_INTERFACE") ? "PIPEWRIGHT_INTERFACE" : "GLOO_SOCKET_IFNAME");
  return {.rendezvous_timeout = seconds("PIPEWRIGHT_RENDEZVOUS_SECONDS", 300),
          .heartbeat_timeout = seconds("PIPEWRIGHT_HEARTBEAT_SECONDS", 15),
          .interface = interfaces.substr(0, interfaces.find(',')),
          .job = value_of("PIPEWRIGHT_JOB_ID")};
}

}  // namespace pipewright
