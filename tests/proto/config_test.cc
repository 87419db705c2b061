#include "proto/config.h"

#include <gmock/gmock.h>
#include <google/protobuf/json/json.h>
#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <set>

#include "pipewright/error.h"
#include "proto/units.h"

namespace pipewright::proto {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

template <class... Parts>
auto fails_with(Parts... parts) {
  return ThrowsMessage<Error>(AllOf(HasSubstr(parts)...));
}
auto parsing(const std::string& text) {
  return [text] { parse_config(text); };
}
auto resolving(const std::string& text, int ranks) {
  return [=] { resolve(parse_config(text), ranks); };
}
std::string canonical(std::string_view text) { return to_string(parse_config(text)); }

Config load(const std::string& name, std::string_view bytes) {
  struct File {
    std::filesystem::path path;
    ~File() { std::filesystem::remove(path); }
  } file{testing::TempDir() + std::to_string(getpid()) + name};
  std::ofstream(file.path, std::ios::binary) << bytes;
  return load_config(file.path);
}

constexpr char kSample[] =
    R"(partitions: 4 ddp: true pipeline: SIMPLE memory_weight: 0.25 assign { module: "blocks.0" partition: 1 })";

TEST(ConfigSpelling, AllTextSpellingsGiveTheSameMessage) {
  for (const char* text : {
           kSample,
           "partitions=4,ddp=true,pipeline=simple,memory_weight=0.25,assign=blocks.0:1",
           ("# it's a job\nPartitions = 4\nDDP = yes # why\npipeline='Simple'; "
            "memory-weight=.25,\nassign=\"blocks.0:1\""),
           R"({"partitions": 4, "ddp": true, "pipeline": "simple", "memory_weight": 0.25,
               "assign": [{"module": "blocks.0", "partition": 1}]})",
           R"(// a job
              {"pipeline_parallel_degree": 4.0, "ddp": "True", /* why */ "pipeline": "SIMPLE",
               "memoryWeight": "0.25", "seed": null, "assign": ["blocks.0:1"]})",
           R"({'partitions': 4, 'ddp': True, 'pipeline': 'simple', 'memory_weight': 0.25, 'seed': None,
               'assign': [{'module': 'blocks.0', 'partition': 1},],})",
           R"(partitions: "4"; ddp: True, pipeline: simple memory_weight: 0.25f
              assign: [<module: "blocks" ".0" partition: 0x1>]  # a = b)",
       }) {
    EXPECT_EQ(canonical(text), kSample) << text;
  }
}

TEST(ConfigSpelling, ReadsEveryFieldAsProtobufWritesIt) {
  Config config = resolve(parse_config(kSample), 8);
  config.set_seed(UINT64_MAX);
  config.set_bucket_cap_mb(0.1 + 0.2);
  config.mutable_assign(0)->set_module("a,b \"c\" #d=é");
  std::string text, json;
  ASSERT_TRUE(google::protobuf::TextFormat::PrintToString(config, &text));
  ASSERT_TRUE(google::protobuf::json::MessageToJsonString(config, &json).ok());
  const std::string binary = config.SerializeAsString();
  EXPECT_EQ(load("a.txtpb", text).SerializeAsString(), binary);
  EXPECT_EQ(load("a.json", json).SerializeAsString(), binary);
  EXPECT_EQ(load("a.pb", binary).SerializeAsString(), binary);
  EXPECT_EQ(parse_config(to_string(config)).SerializeAsString(), binary);
}

TEST(ConfigSpelling, APathIsKeptAsItIs) {
  for (const std::string path : {"l'\u00E9t\u00E9", "l\u2019\u00E9t\u00E9", "Bob's run", "lr=0.1/a b", "a#b"}) {
    for (const std::string& text :
         {"report_dir=" + path + ",seed=1 # note", R"({"report_dir": ")" + path + R"(", "seed": 1})",
          "report_dir: \u201C" + path + "\u201D seed: 1"}) {
      const Config config = parse_config(text);
      EXPECT_EQ(config.report_dir(), path) << text;
      EXPECT_EQ(config.seed(), 1) << text;
    }
  }
  EXPECT_EQ(parse_config("report_dir: \"\u201Ca\u00A0b\u201D\"").report_dir(), "\u201Ca\u00A0b\u201D");
  EXPECT_EQ(parse_config("report_dir='a b=c'").report_dir(), "a b=c");
}

TEST(ConfigSpelling, ALineThatStartsWithASemicolonIsAComment) {
  EXPECT_EQ(canonical("; microbatches=8\nseed=1 ; ddp=true\n  ;partitions=2"), "ddp: true seed: 1");
}

TEST(ConfigSpelling, SkippedRewritesMayBeAList) {
  EXPECT_EQ(parse_config(R"({"skip_rewrites": ["attention", "dropout"]})").skip_rewrites(), "attention+dropout");
}

TEST(ConfigErrors, WhatCouldBeReadInTwoWaysIsRefused) {
  EXPECT_THAT(parsing("recompute=1"), fails_with("auto or never or always"));
  EXPECT_THAT(parsing("device=0"), fails_with("cpu or gpu"));
  EXPECT_THAT(parsing(R"({"microbatches": 010})"), fails_with("config: "));
  EXPECT_THAT(parsing("microbatches: 010"), fails_with("octal"));
  EXPECT_THAT(parsing("report_dir=out microbatches=6"), fails_with("two settings"));
  EXPECT_THAT(parsing("report_dir=~/out"), fails_with("only a shell expands"));
}

TEST(ConfigSpelling, SageMakerSettingsWorkAsTheyStand) {
  EXPECT_EQ(
      canonical("ddp=True,microbatches=1,optimize=speed,partitions=4,pipeline=interleaved,placement_strategy=spread"),
      "partitions: 4 ddp: true microbatches: 1 pipeline: INTERLEAVED placement_strategy: SPREAD optimize: SPEED");
  EXPECT_EQ(canonical("placement_strategy=DPT"), "placement_strategy: CLUSTER");
  EXPECT_EQ(canonical("placement_strategy=TPD"), "placement_strategy: SPREAD");
  EXPECT_EQ(canonical("prescaled_batch=true,horovod=False,sdp_reduce_bucket_size=500000000"), "");
}

TEST(ConfigSpelling, SageMakersWrappersAreTakenOff) {
  EXPECT_EQ(canonical(R"({"enabled": true, "parameters": {"partitions": 2}})"), "partitions: 2");
  EXPECT_EQ(canonical(R"({'smdistributed': {'modelparallel': {'enabled': True, 'parameters': {'partitions': 2}}},
                          'mpi': {'enabled': True, 'processes_per_host': 8}})"),
            "partitions: 2");
  EXPECT_EQ(canonical(R"({"distribution": {"smdistributed": {"modelparallel": {"parameters": {"partitions": 2}}},
                                           "torch_distributed": {"enabled": true}}})"),
            "partitions: 2");
  EXPECT_THAT(parsing("{\n'enabled': False, 'parameters': {}}"), fails_with("config:2: enabled", "partitions=1"));
  EXPECT_THAT(parsing("{'parameters': {\n'partitons': 2}}"), fails_with("config:2: ", "partitions?"));
  EXPECT_THAT(parsing("{'mpi': {'enabled': True}}"), fails_with("unknown key \"mpi\""));
}

TEST(ConfigLimits, WhatIsPastOneIsRefused) {
  EXPECT_EQ(parse_config("microbatches=65536").microbatches(), 65536);
  EXPECT_THAT(parsing("microbatches=65537"), fails_with("microbatches must be at most 65536"));
  EXPECT_THAT(parsing("virtual_stages=65"), fails_with("virtual_stages must be at most 64"));
  EXPECT_THAT(parsing("partitions=2147483647"), fails_with("partitions must be at most 1048576"));
  EXPECT_THAT(parsing(std::string(2 << 20, ' ')), fails_with("too large"));
}

TEST(ConfigLimits, AConfigMayBeFullOfPins) {
  std::string text;
  for (int i = 0; i < 60'000; ++i) text += "assign=h" + std::to_string(i) + ":0\n";
  EXPECT_EQ(parse_config(text).assign_size(), 60'000);
  EXPECT_THAT(parsing(text + "assign=h7:1"), fails_with("config:60001: ", "given twice"));
}

TEST(ConfigFile, HasAnyName) {
  for (const char* name : {"a.pbtxt", "a.textproto", "A.TXTPB", " mod\u00E8le d'\u00E9t\u00E9.cfg"}) {
    EXPECT_EQ(to_string(load(name, kSample)), kSample);
  }
}

TEST(ConfigFile, ReadsWhatEditorsSave) {
  EXPECT_EQ(load("a.json", "\xEF\xBB\xBF{\r\n\u201Cpartitions\u201D:\u00A02\r\n}\r\n").partitions(), 2);
  EXPECT_EQ(load("a.txt", "# comment\rpartitions=2\rddp=true").partitions(), 2);
  EXPECT_EQ(load("a.txt", std::string_view("\xFF\xFEs\0e\0e\0d\0=\0007\0", 14)).seed(), 7);
  EXPECT_EQ(load("a.txt", std::string_view("\xFE\xFF\0s\0e\0e\0d\0=\0007", 14)).seed(), 7);
}

TEST(ConfigFile, TellsTextFromBinaryWhateverTheName) {
  EXPECT_EQ(to_string(load("text.pb", kSample)), kSample);
  EXPECT_EQ(to_string(load("binary.conf", parse_config(kSample).SerializeAsString())), kSample);
  EXPECT_EQ(load("printable.pb", "x*").seed(), 42);
}

TEST(ConfigFile, ErrorsNameTheFileAndLine) {
  EXPECT_THAT([] { load("a.txtpb", "# one\npartitions: 2\nmicrobatches: 0\n"); },
              fails_with("a.txtpb:3: microbatches"));
  EXPECT_THAT([] { load("a.txtpb", "assign {\n module: 'a'\n partiton: 1\n}"); },
              fails_with("a.txtpb:3: ", "partition?"));
  EXPECT_THAT([] { load("a.json", "{\n\"ddp\": true,\n\"seed\": -1\n}"); }, fails_with("a.json:3: seed"));
  EXPECT_THAT([] { load("a.json", "{\n\"ddp\": true,\n\"seed\" 1\n}"); }, fails_with("a.json:3: ", "JSON"));
  EXPECT_THAT([] { load("a.conf", "ddp=true\r\nseed\r\n"); }, fails_with("a.conf:2: ", "key=value"));
}

TEST(ConfigFile, RefusesWhatIsNotAConfig) {
  EXPECT_THAT([] { load_config("no-such.json"); }, fails_with("no-such.json", "No such file"));
  EXPECT_THAT([] { load_config(testing::TempDir()); }, fails_with("directory"));
  EXPECT_THAT([] { load("a.json", std::string(2 << 20, ' ')); }, fails_with("too large"));
  EXPECT_THAT([] { load("a.json", ""); }, fails_with("a.json", "empty"));
  EXPECT_THAT([] { load("cut.pb", "\x08"); }, fails_with("cut.pb", "whole binary config"));
  EXPECT_THAT([] { load("new.pb", "\xA0\x06\x01"); }, fails_with("field number 100"));
  EXPECT_THAT([] { load("new.pb", "\x20\x1F"); }, fails_with("pipeline has no value number 31"));
}

TEST(ConfigErrors, AnUnknownKeySuggestsTheNearest) {
  EXPECT_THAT(parsing("microbatchs=2"), fails_with("\"microbatchs\"", "Did you mean microbatches?"));
  EXPECT_THAT(parsing("timeout=2"), fails_with("Did you mean timeout_seconds?"));
  EXPECT_THAT(parsing("pipeline_paralel_degree=2"), fails_with("Did you mean pipeline_parallel_degree?"));
  EXPECT_THAT(parsing("zzz=2"), fails_with("The keys are partitions, ddp"));
}

TEST(ConfigErrors, MissingFeaturesAreRefusedByName) {
  const auto resolving = [](const char* text) { return [=] { resolve(parse_config(text), 8); }; };
  EXPECT_THAT(resolving("tensor_parallel_degree=3"), fails_with("does not divide the job's 8 ranks", "1, 2, 4, 8"));
  EXPECT_THAT(resolving("tensor_parallel_degree=4,partitions=4"), fails_with("needs 16 ranks", "partitions=2"));
  EXPECT_THAT(resolving("sharded_data_parallel_degree=4,partitions=4"), fails_with("replicas, which is 2", "1, 2"));
  EXPECT_THAT(parsing("tensor_parallel_seed=2"), fails_with("the masks that one rank would", "set it to 0"));
  EXPECT_THAT(parsing(R"({"fp16_params": true})"), fails_with("fp16_params", "not supported"));
  EXPECT_THAT(parsing("ddp_port=80"), fails_with("ddp_port", "Remove it."));
  EXPECT_EQ(canonical("device=CUDA"), canonical("device=gpu"));
}

TEST(ConfigErrors, BadValuesNameTheFieldAndWhatItTakes) {
  EXPECT_THAT(parsing("partitions=2.5"), fails_with("partitions must be a whole number"));
  EXPECT_THAT(parsing("partitions="), fails_with("partitions must be a whole number"));
  EXPECT_THAT(parsing("partitions=4294967298"), fails_with("at most 2147483647"));
  EXPECT_THAT(parsing("partitions: -1"), fails_with("partitions must be 1 or more"));
  EXPECT_THAT(parsing("partitions { }"), fails_with("takes one value"));
  EXPECT_THAT(parsing("ddp=maybe"), fails_with("true or false"));
  EXPECT_THAT(parsing("optimize=both"), fails_with("speed or memory"));
  EXPECT_THAT(parsing("memory_weight=nan"), fails_with("memory_weight must be from 0"));
  EXPECT_THAT(parsing("memory_weight=0,5"), fails_with("expected key=value"));
  EXPECT_THAT(parsing("timeout_seconds=inf"), fails_with("timeout_seconds must be above 0"));
  EXPECT_THAT(parsing("partitions=2,pipeline_parallel_degree=4"), fails_with("given twice, as 2 and as 4"));
  EXPECT_THAT(parsing(R"({"seed": 1, "seed": 2})"), fails_with("given twice"));
  EXPECT_THAT(parsing("assign=head"), fails_with("MODULE:PARTITION"));
  EXPECT_THAT(parsing("assign=:1"), fails_with("needs a module"));
  EXPECT_THAT(parsing("assign { module: 'head' }"), fails_with("needs a partition"));
  EXPECT_THAT(parsing("assign=head:0,assign=head:1"), fails_with("\"head\" is given twice"));
}

TEST(ConfigErrors, DamagedTextIsReadOrRefusedButNeverCrashes) {
  constexpr std::string_view kMarks = "{}[]<>:,;=\"'\\#/*-\n 0.e";
  std::mt19937 random(1);
  int refused = 0;
  for (const std::string original :
       {kSample, R"({"seed": 1e3, "assign": [{"module": "a", "partition": 1}]})", "ddp=true, assign='a:1' /* b */"}) {
    for (int trial = 0; trial < 2000; ++trial) {
      std::string text = original;
      for (int i = 0; i <= trial % 3; ++i) text[random() % text.size()] = kMarks[random() % kMarks.size()];
      try {
        parse_config(text.substr(0, trial % 2 ? text.size() : random() % text.size()));
      } catch (const Error&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 3000);
  std::string deep;
  for (int i = 0; i < 100'000; ++i) deep += "\"a\":{";
  EXPECT_THAT(parsing(deep), fails_with("nested too deeply"));
  EXPECT_THAT(parsing("{" + deep), fails_with("nested too deeply"));
}

TEST(SetField, ReplacesValuesAddsPinsAndChangesNothingOnError) {
  Config config = parse_config("partitions=2,ddp=true,assign=a:0");
  set_field(config, "pipeline_parallel_degree", "4");
  set_field(config, "ddp", "False");
  set_field(config, "assign", "b:3");
  EXPECT_THAT([&] { set_field(config, "assign", "a:1"); }, fails_with("given twice"));
  EXPECT_THAT([&] { set_field(config, "partitions", "0"); }, fails_with("1 or more"));
  EXPECT_EQ(to_string(config), canonical("partitions=4,ddp=false,assign=a:0,assign=b:3"));
}

TEST(Config, AMemoryLimitIsASizeInAnyUsualSpelling) {
  EXPECT_EQ(parse_bytes("12GiB"), int64_t{12} << 30);
  EXPECT_EQ(parse_bytes(" 1.5 gb"), 1'500'000'000);
  EXPECT_EQ(parse_bytes("800M"), 800 << 20);
  EXPECT_EQ(parse_bytes("4096"), 4096);
  for (const char* text : {"GiB", "0", "-1G", "12i", "nan", "1e30", "12 apples"}) {
    EXPECT_THAT(parsing(std::string("memory_limit=") + text), fails_with("memory_limit", "such as 12GiB"));
  }
}

TEST(Resolve, RefusesTwoPrecisions) {
  EXPECT_THAT([] { resolve(parse_config("fp16=true,bf16=true"), 1); }, fails_with("fp16 and bf16", "Keep one"));
}

TEST(Resolve, SetsEveryFieldThatHasAFixedDefault) {
  const std::set<std::string_view> open = {"seed",       "virtual_stages", "memory_limit", "plan_file",   "hardware",
                                           "report_dir", "skip_rewrites",  "device",       "trace_device"};
  const Config resolved = resolve({}, 4);
  for (int i = 0; i < Config::descriptor()->field_count(); ++i) {
    const auto* field = Config::descriptor()->field(i);
    if (field->is_repeated()) continue;
    EXPECT_EQ(resolved.GetReflection()->HasField(resolved, field), !open.contains(field->name())) << field->name();
  }
  EXPECT_EQ(to_string(resolve(resolved, 4)), to_string(resolved));
}

TEST(Resolve, DefaultsFollowTheFieldsThatWereGiven) {
  EXPECT_EQ(resolve({}, 4).partitions(), 4);
  EXPECT_EQ(resolve(parse_config("ddp=true"), 4).partitions(), 1);
  EXPECT_EQ(resolve(parse_config("ddp=true,partitions=2"), 8).active_microbatches(), 4);
  EXPECT_EQ(resolve(parse_config("optimize=memory"), 1).memory_weight(), 1);
  EXPECT_EQ(resolve(parse_config("optimize=memory,memory_weight=0"), 1).memory_weight(), 0);
  EXPECT_FALSE(resolve(parse_config("rewrites=false"), 1).rewrites());
}

TEST(Resolve, RefusesAConfigThatDoesNotFitTheJob) {
  EXPECT_THAT(resolving("partitions=4", 2), fails_with("needs 4 ranks", "-n 4"));
  EXPECT_THAT(resolving("partitions=4,ddp=true", 6), fails_with("does not divide", "1, 2, 3, 6"));
  EXPECT_THAT(resolving("partitions=2", 6), fails_with("ddp=true to train 3 replicas"));
  EXPECT_THAT(resolving("assign=head:2", 2), fails_with("\"head\" names partition 2", "the last is 1"));
  EXPECT_THAT(resolving("default_partition=2", 2), fails_with("default_partition"));
}

TEST(Warnings, AnIdlePipelineEarnsOneWithABetterNumber) {
  const auto advice = [](std::string_view text) { return warnings(resolve(parse_config(text), 4)); };
  EXPECT_THAT(advice("microbatches=1"), ElementsAre(AllOf(HasSubstr("75%"), HasSubstr("microbatches=16"))));
  EXPECT_THAT(advice("microbatches=8,active_microbatches=2"), ElementsAre(HasSubstr("Raise it to 4")));
  EXPECT_THAT(advice("microbatches=8,active_microbatches=2,pipeline=simple"), IsEmpty());
  EXPECT_THAT(advice("microbatches=4"), IsEmpty());
}

}  // namespace
}  // namespace pipewright::proto
