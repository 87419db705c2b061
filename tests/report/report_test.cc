#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>
#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>

#include <nlohmann/json.hpp>

#include "report/chrome_trace.h"
#include "report/html.h"

namespace pipewright {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

template <class T>
T parse(std::string_view text) {
  T message;
  ABSL_CHECK(google::protobuf::TextFormat::ParseFromString(text, &message));
  return message;
}

class Report : public testing::Test {
 protected:
  void add_module(std::string_view path) { plan_.mutable_stages(0)->add_modules()->set_path(path); }

  proto::Plan plan_ = parse<proto::Plan>(R"(
    partitions: 2 replicas: 1 pipeline: INTERLEAVED microbatches: 1 active_microbatches: 2 memory_limit: 1000
    stages { partition: 0 forward_seconds: 0.25 backward_input_seconds: 0.25 }
    stages { partition: 1 forward_seconds: 0.25 backward_input_seconds: 0.25 }
    links { from: 0 to: 1 }
    seconds { record: 0.5 pipeline: 1 update: 0.5 }
    memory { parameters: 100 activations: 400 } memory { parameters: 200 })");
  proto::Run run_ = parse<proto::Run>(R"(
    step: 4 step_seconds: 3
    ranks { rank: 1 partition: 1 peak_bytes: 210 spans { kind: FORWARD stage: 1 start: 1 finish: 1.375 } }
    ranks { rank: 0 peak_bytes: 750 spans { kind: RECORD finish: 0.5 } spans { kind: UPDATE start: 2 finish: 3 } })");
};

TEST_F(Report, GivesItsRatesItsSpeedAndTheLosses) {
  plan_.MergeFrom(
      parse<proto::Plan>(R"(rates: "Of <mine>." rows: 2 tokens: 1200 flops: 600 peak_flops_per_second: 200)"));
  run_.MergeFrom(
      parse<proto::Run>("losses { step: 1 loss: 3 } losses { step: 2 loss: nan } losses { step: 5 loss: 1 }"));
  EXPECT_THAT(html_report(plan_, &run_),
              AllOf(HasSubstr("Of &lt;mine&gt;."), HasSubstr("on each rank</td><td>300</td><td>200</td>"),
                    HasSubstr("peak</td><td>75.0%</td><td>50.0%</td>"), HasSubstr(R"(points="70.0,10.0 990.0,190.0 ")"),
                    HasSubstr("not finite at 1 of")));
}

TEST_F(Report, ShowsPredictionsAloneBeforeARun) {
  EXPECT_THAT(html_report(plan_, nullptr), AllOf(HasSubstr("<b>whole step</b></td><td>2.00 s</td></tr>"),
                                                 HasSubstr("forward of microbatch 0 on stage 1: 750 ms to 1000 ms"),
                                                 HasSubstr(R"(class="activations" style="width:40.00%")"),
                                                 HasSubstr(R"(class="limit")"), Not(HasSubstr("Measured"))));
}

TEST_F(Report, PutsMeasurementsBesidePredictions) {
  EXPECT_THAT(html_report(plan_, &run_),
              AllOf(HasSubstr(R"(<td>2.00 s</td><td>3.00 s</td><td><small class="miss">+50%)"),
                    HasSubstr("<b>375.0 ms</b>"), HasSubstr("<td>200 B</td><td>210 B</td><td><small>+5%")));
}

TEST_F(Report, BothTimelinesShareAScale) {
  const std::string html = html_report(plan_, &run_);
  const std::string_view half_a_second = R"(<rect x="70.00" y="34" width="149.00")";
  EXPECT_NE(html.find(half_a_second), html.rfind(half_a_second));
}

TEST_F(Report, ModuleNamesStayText) {
  for (int i = 0; i < 20; ++i) {
    for (const char* leaf : {".a", ".b"}) add_module(absl::StrCat("<script>\"'\xFF", i, leaf));
  }
  EXPECT_THAT(html_report(plan_, &run_), AllOf(HasSubstr("&lt;script&gt;&quot;&#39;\uFFFD7.b"),
                                               Not(HasSubstr("<script")), Not(HasSubstr("\xFF"))));
}

TEST_F(Report, FoldsLongListsByPrefix) {
  for (const char* path : {"h.0.attn", "h.0.mlp", "h.1.attn", "h.1.mlp", "h.2.attn"}) add_module(path);
  EXPECT_THAT(html_report(plan_, nullptr),
              AllOf(HasSubstr(R"(<summary><span class="module"><code>h.1</code>)"), HasSubstr("<code>h.1.mlp</code>"),
                    Not(HasSubstr("<code>h.2</code>"))));
}

TEST_F(Report, NamesAFoldedListOfLayersByItsRange) {
  for (const char* path : {"wte", "h.0.attn", "h.0.mlp", "h.1.attn", "h.1.mlp"}) add_module(path);
  EXPECT_THAT(html_report(plan_, nullptr), HasSubstr("<code>h.0 … h.1</code>"));
}

TEST_F(Report, ChromeTraceHasEveryRankAndASummary) {
  const json trace = json::parse(chrome_trace(plan_, run_));
  EXPECT_EQ(trace["otherData"], json::parse(R"({"step": 4, "expected_step_seconds": 2, "measured_step_seconds": 3,
      "expected_peak_bytes": [500, 200], "measured_peak_bytes": [750, 210]})"));
  std::vector<std::string> spans;
  for (const json& event : trace["traceEvents"]) {
    if (event["ph"] == "X") spans.push_back(json{event["pid"], event["name"], event["ts"], event["dur"]}.dump());
  }
  EXPECT_THAT(spans, testing::ElementsAre(R"([0,"record",0,500000])", R"([0,"update",2000000,1000000])",
                                          R"([1,"1F0",1000000,375000])"));
}

}  // namespace
}  // namespace pipewright
