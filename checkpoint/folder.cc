#include "checkpoint/folder.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>

#include "proto/settings.h"

namespace pipewright {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "checkpoint-";
constexpr std::string_view kDraft = ".partial";

// These patterns match the files that we write, and OutputFile's drafts of them. They are deleted in this order, the
// proofs last.
constexpr const char* kOwnFiles[] = {"part-[0-9][0-9][0-9][0-9][0-9].safetensors",
                                     "part-[0-9][0-9][0-9][0-9][0-9].safetensors.[0-9]*.tmp", "manifest.pb.[0-9]*.tmp",
                                     "manifest.pb", ".pipewright-checkpoint-[0-9]*"};
// These patterns match the files of torch.save, transformers, Lightning, DeepSpeed and torch.distributed.checkpoint.
constexpr const char* kSavedWeights[] = {"*.safetensors", "*.pt", "*.pth", "*.ckpt", "*.distcp", "pytorch_model*"};

bool matches(const fs::path& path, const char* pattern) { return fnmatch(pattern, path.filename().c_str(), 0) == 0; }

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::string name_of(int64_t number) { return absl::StrFormat("%s%06d", kPrefix, number); }
fs::path draft_of(const fs::path& checkpoint) { return absl::StrCat(checkpoint.string(), kDraft); }
fs::path marker_of(const fs::path& path) { return path / absl::StrCat(".pipewright-", path.stem().string()); }

// Returns nothing unless the name has the very spelling that we write.
std::optional<int64_t> number_of(const fs::path& path, std::string_view suffix = "") {
  const std::string name = path.filename().string();
  uint32_t number = 0;
  const bool fits = absl::SimpleAtoi(absl::StripSuffix(absl::StripPrefix(name, kPrefix), suffix), &number) &&
                    name == absl::StrCat(name_of(number), suffix);
  return fits ? std::optional<int64_t>(number) : std::nullopt;
}

std::vector<fs::path> entries_of(const fs::path& folder, std::error_code& error) {
  std::vector<fs::path> entries;
  for (fs::directory_iterator next(folder, error), end; next != end; next.increment(error)) entries.push_back(*next);
  std::ranges::sort(entries);
  return entries;
}

// Returns the entries that are numbered as ours are, the highest first.
std::vector<fs::path> list(const fs::path& folder, std::string_view suffix) {
  std::error_code error;
  std::vector<fs::path> found = entries_of(folder, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    throw Error(absl::StrCat("cannot list the checkpoints in ", folder.string(), ": ", error.message(),
                             ". Name a folder that this user may read."));
  }
  std::erase_if(found, [&](const fs::path& path) { return !number_of(path, suffix); });
  std::ranges::sort(found, std::greater(), [&](const fs::path& path) { return number_of(path, suffix); });
  return found;
}

// Returns 0 if the checkpoint's manifest cannot be read.
int format_of(const fs::path& checkpoint) {
  try {
    return read_manifest(checkpoint).format();
  } catch (const Error&) {
    return 0;
  }
}

bool is_provably_ours(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(fs::symlink_status(path, ignored)) && (is_present(marker_of(path)) || format_of(path) == 1);
}

bool looks_like_saved_weights(const fs::path& path) {
  return std::ranges::any_of(kSavedWeights, [&](const char* pattern) { return matches(path, pattern); });
}

}  // namespace

bool is_checkpoint(const fs::path& path) {
  return is_present(manifest_file(path)) || is_present(part_file(path, 0)) || is_present(marker_of(path));
}

std::vector<fs::path> checkpoints_at(const fs::path& folder) {
  if (is_checkpoint(folder)) return {folder};
  std::vector<fs::path> found = list(folder, "");
  std::erase_if(found, std::not_fn(is_checkpoint));
  return found;
}

std::string describe_foreign_checkpoints(const fs::path& folder) {
  std::error_code ignored;
  std::vector<std::string> names;
  for (const fs::path& path : entries_of(folder, ignored)) {
    if (number_of(path, kDraft) && (is_provably_ours(path) || fs::is_empty(path, ignored))) continue;
    if (path.filename().string().starts_with("checkpoint") || looks_like_saved_weights(path) ||
        std::ranges::any_of(entries_of(path, ignored), looks_like_saved_weights)) {
      names.push_back(path.filename());
    }
  }
  if (names.empty()) return "";
  return absl::StrCat(" It holds ", proto::quote_some(names),
                      ", which another program wrote, or which were moved there. Pipewright leaves them as they are.");
}

fs::path begin_checkpoint(const fs::path& folder) {
  if (is_checkpoint(folder)) {
    throw Error(
        absl::StrCat(folder.string(), " is itself a checkpoint. Save into the folder that holds it, or another."));
  }
  std::ranges::for_each(list(folder, kDraft), discard_draft);
  const std::vector<fs::path> earlier = checkpoints_at(folder);
  int64_t number = earlier.empty() ? 1 : number_of(earlier.front()).value() + 1;
  while (is_present(folder / name_of(number)) || is_present(draft_of(folder / name_of(number)))) ++number;

  fs::path draft = draft_of(folder / name_of(number));
  std::error_code error;
  if (!fs::create_directories(draft, error) || !std::ofstream(marker_of(draft))) {
    throw Error(absl::StrCat("cannot make ", draft.string(), ": ",
                             error ? error.message() : std::generic_category().message(errno),
                             ". Use a folder that is writable and has room."));
  }
  if (earlier.empty()) flush_folder(folder / "..");
  return draft;
}

void commit_checkpoint(const fs::path& draft, const proto::Checkpoint& manifest, int keep, const Damaged& damaged) {
  write_manifest(draft, manifest);
  open_parts(draft, read_manifest(draft));
  rename_durably(draft, fs::path(draft).replace_extension());

  for (const fs::path& old : checkpoints_at(draft.parent_path())) {
    if (!is_provably_ours(old)) continue;
    if (keep == 0) {
      rename_durably(old, draft_of(old));
      discard_draft(draft_of(old));
    } else if (!damaged.contains(fs::weakly_canonical(old)) && format_of(old) > 0) {
      --keep;
    }
  }
}

void discard_draft(const fs::path& draft) {
  std::error_code ignored;
  const bool is_ours = is_provably_ours(draft);
  const std::vector<fs::path> files = is_ours ? entries_of(draft, ignored) : std::vector<fs::path>();
  for (const char* pattern : kOwnFiles) {
    for (const fs::path& file : files) {
      if (matches(file, pattern)) unlink(file.c_str());
    }
  }
  // A kill can leave an empty draft, without its marker. Whatever the user added to a checkpoint keeps its old path.
  const fs::path checkpoint = fs::path(draft).replace_extension();
  if (rmdir(draft.c_str()) != 0 && is_ours && !is_present(checkpoint) && !is_checkpoint(draft))
    fs::rename(draft, checkpoint, ignored);
}

}  // namespace pipewright
