#include <absl/flags/flag.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "checkpoint/folder.h"
#include "cli/command.h"
#include "cli/flags.h"
#include "proto/units.h"

namespace pipewright::cli {
namespace {

namespace fs = std::filesystem;

struct Verified {
  proto::Checkpoint manifest;
  FileTensors weights;
};

Verified verify(const fs::path& checkpoint) {
  proto::Checkpoint manifest = read_manifest(checkpoint);
  for (int part = 0; part < manifest.parts_size(); ++part) verify_part(checkpoint, part, manifest.parts(part));
  FileTensors weights = weights_among(open_parts(checkpoint, manifest));
  for (const std::string& name : manifest.transient_buffers()) weights.erase(name);
  return {std::move(manifest), std::move(weights)};
}

std::string summary(const Verified& checkpoint) {
  const proto::Checkpoint& manifest = checkpoint.manifest;
  int64_t bytes = 0;
  for (const proto::Checkpoint::Part& part : manifest.parts()) bytes += part.bytes();
  std::string optimizers;
  for (const proto::Checkpoint::Optimizer& optimizer : manifest.optimizers())
    absl::StrAppend(&optimizers, ", ", absl::CHexEscape(optimizer.kind()));
  return absl::StrFormat("whole, format %d, %s in %d parts, %d train steps, %d tensors%s", manifest.format(),
                         proto::format_bytes(bytes), manifest.parts_size(), manifest.train_steps(),
                         checkpoint.weights.size(), optimizers);
}

int inspect(std::span<const fs::path> checkpoints, bool lists_tensors) {
  int status = 0;
  for (const fs::path& path : checkpoints) {
    try {
      const Verified checkpoint = verify(path);
      absl::PrintF("%s: %s\n", path.string(), summary(checkpoint));
      if (!lists_tensors) continue;
      for (const auto& [name, tensor] : checkpoint.weights)
        absl::PrintF("  %s  %s\n", absl::Utf8SafeCHexEscape(name), tensor.type().to_string());
    } catch (const Damage& damage) {
      absl::PrintF("%s: damaged: %s\n", path.string(), damage.what());
      status = 1;
    }
  }
  return status;
}

int export_newest(std::span<const fs::path> checkpoints, fs::path file) {
  if (file.empty()) {
    file = "model.safetensors";
    if (std::error_code error; fs::exists(file, error))
      throw Error("model.safetensors is there already. Name the file with --output.");
  }
  for (const fs::path& path : checkpoints) {
    try {
      const FileTensors weights = verify(path).weights;
      std::vector<NamedType> types;
      for (const auto& [name, tensor] : weights) types.push_back({name, tensor.type()});
      SafetensorsWriter writer(file, types);
      for (const auto& [name, tensor] : weights) writer.append(tensor.read(tensor.type()));
      writer.finish();
      absl::PrintF("wrote the %d tensors of %s to %s\n", weights.size(), path.string(), file.string());
      return 0;
    } catch (const Damage& damage) {
      absl::FPrintF(stderr, "pipewright: %s\n", damage.what());
    }
  }
  throw Error("no checkpoint is whole. Restore one from a copy.");
}

int run_checkpoint(const Arguments& arguments) {
  const std::vector<std::string>& words = arguments.operands;
  if (words.size() != 2 || (words[0] != "inspect" && words[0] != "export")) {
    throw Error(
        "checkpoint needs inspect or export and a folder, as in `pipewright checkpoint export DIR --output FILE`.");
  }
  if (words[0] == "inspect" && !absl::GetFlag(FLAGS_output).empty())
    throw Error("inspect writes no file. Leave --output out, or use export.");
  const std::vector<fs::path> checkpoints = checkpoints_at(words[1]);
  if (checkpoints.empty())
    throw Error(absl::StrCat("there is no checkpoint of Pipewright's in ", words[1], ".",
                             describe_foreign_checkpoints(words[1]), " Name the folder that the job saves into."));
  return words[0] == "inspect" ? inspect(checkpoints, is_checkpoint(words[1]))
                               : export_newest(checkpoints, absl::GetFlag(FLAGS_output));
}

}  // namespace

Command checkpoint_command() {
  return {
      .name = "checkpoint",
      .summary = "Verify checkpoints, or export their weights",
      .usage = "inspect|export DIR [--output FILE]",
      .details =
          "DIR is a folder of checkpoints, or one of them. inspect verifies each, and fails if one is damaged; for a\n"
          "single checkpoint it also lists the tensors. export merges the parameters and buffers of the newest whole\n"
          "one into a file, by default model.safetensors.",
      .flags = {{FLAGS_output, "FILE"}},
      .flags_follow_operands = true,
      .run = run_checkpoint,
  };
}

}  // namespace pipewright::cli
