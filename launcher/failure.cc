#include "launcher/failure.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>
#include <c10/util/Exception.h>

#include <cstdlib>
#include <iostream>
#include <nlohmann/json.hpp>

#include "proto/file_bytes.h"

namespace pipewright {

Blame::Blame(int rank, std::string_view fault) : Error(absl::StrCat("rank ", rank, ": ", fault)), rank_(rank) {}

std::string_view Blame::fault() const {
  const std::string_view text = what();
  return text.substr(text.find(':') + 2);
}

Failure make_failure(Failure::Kind kind, int rank, std::string_view host, std::string_view message) {
  Failure failure;
  failure.set_kind(kind);
  failure.set_rank(rank);
  failure.set_host(host);
  failure.set_message(message);
  failure.set_unix_seconds(absl::ToUnixSeconds(absl::Now()));
  return failure;
}

std::string describe(const Failure& failure) {
  if (failure.kind() == Failure::STOPPED) return failure.message();
  return absl::StrCat("rank ", failure.rank(), failure.host().empty() ? "" : " on ", failure.host(),
                      " failed first: ", failure.message());
}

void write_torchrun_error_file(const Failure& failure, int own_rank) {
  const char* file = std::getenv("TORCHELASTIC_ERROR_FILE");
  if (file == nullptr || *file == '\0') return;
  nlohmann::json json;
  json["message"]["message"] = describe(failure);
  json["message"]["extraInfo"] = {
      {"timestamp", absl::StrCat(failure.unix_seconds() - (own_rank == failure.rank() ? 1 : 0))},
      {"py_callstack", describe(failure)}};
  try {
    proto::write_file(file, json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  } catch (const Error& error) {
    absl::FPrintF(stderr, "pipewright: %s\n", error.what());
  }
}

std::string message_of(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "something other than a std::exception was thrown";
  }
}

void exit_with_failure() {
  std::cout.flush();
  std::fflush(nullptr);
  std::_Exit(1);
}

}  // namespace pipewright
