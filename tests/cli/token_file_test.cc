#include "cli/token_file.h"

#include <gmock/gmock.h>

#include "pipewright/error.h"
#include "tests/cli/scratch.h"

namespace pipewright::cli {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class TokenFileTest : public testing::Test {
 protected:
  std::vector<int64_t> ids(std::string_view name, std::string_view bytes, std::string_view dtype = "") {
    TokenFile file(scratch_.write(name, bytes), 100'278, 1, dtype);
    std::vector<int64_t> all(file.size());
    file.read(0, all);
    return all;
  }

  std::string refusal(const std::string& path) {
    try {
      TokenFile(path, 256, 2).check_ids();
      return "accepted";
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), HasSubstr(path));
      return error.what();
    }
  }
  std::string refusal(std::string_view name, std::string_view bytes) { return refusal(scratch_.write(name, bytes)); }

  Scratch scratch_;
};

TEST_F(TokenFileTest, TextIsReadAsBytes) { EXPECT_THAT(ids("a.txt", "a\r\né"), ElementsAre(97, 13, 10, 0xC3, 0xA9)); }

TEST_F(TokenFileTest, BinIsReadAsUint16) {
  EXPECT_THAT(ids("a.BIN", bytes_of<uint16_t>({50256, 1})), ElementsAre(50256, 1));
}

TEST_F(TokenFileTest, NpyIsReadInEveryIntegerType) {
  EXPECT_THAT(ids("a.npy", npy("|u1", "(2,)", "\xFF\1")), ElementsAre(255, 1));
  EXPECT_THAT(ids("a.npy", npy("|i1", "(2,)", "\x7F\1")), ElementsAre(127, 1));
  EXPECT_THAT(ids("a.npy", npy("<u2", "(2,)", bytes_of<uint16_t>({50256, 1}))), ElementsAre(50256, 1));
  EXPECT_THAT(ids("a.npy", npy(">i2", "(2,)", "\1\2\2\1")), ElementsAre(258, 513));
  EXPECT_THAT(ids("a.npy", npy("<i4", "(2, 2)", bytes_of<int32_t>({70000, 1, 2, 3}))), ElementsAre(70000, 1, 2, 3));
  EXPECT_THAT(ids("misnamed.bin", npy("<i8", "(1, 2)", bytes_of<int64_t>({70000, 1}), true)), ElementsAre(70000, 1));
}

TEST_F(TokenFileTest, WideIdsAreReadOnlyIfSomethingSaysTheirType) {
  std::vector<int32_t> wide(300, 11);
  wide[0] = 100'277;
  for (const size_t count : {3, 300}) {
    const std::string bytes = bytes_of(wide).substr(0, 4 * count);
    EXPECT_THAT([&] { ids("a.bin", bytes); }, ThrowsMessage<Error>(HasSubstr("--dtype int32")));
  }
  EXPECT_THAT(refusal("a.bin", bytes_of(wide)), HasSubstr("wider"));
  EXPECT_THAT(refusal("a.tokens", bytes_of(wide)), HasSubstr("--dtype"));
  for (const char* name : {"a.bin", "a.tokens"})
    EXPECT_THAT(ids(name, bytes_of(wide), "int32"), testing::ElementsAreArray(wide));
  EXPECT_THAT([&] { ids("a.bin", "abcdef", "int32"); }, ThrowsMessage<Error>(HasSubstr("no multiple of 4")));
  EXPECT_THAT([&] { ids("a.bin", "abcd", "float32"); }, ThrowsMessage<Error>(HasSubstr("--dtype must be one of")));
}

TEST_F(TokenFileTest, ATinyVocabularyIsNotTakenForWideIds) {
  std::vector<uint16_t> bases(400);
  for (size_t i = 0; i < bases.size(); ++i) bases[i] = i % 7 % 4;
  EXPECT_EQ(refusal("a.bin", bytes_of(bases)), "accepted");
}

TEST_F(TokenFileTest, AMegatronIndexSaysTheType) {
  const std::string index =
      absl::StrCat(std::string_view("MMIDIDX\0\0", 9), bytes_of<int64_t>({1}), "\4", bytes_of<int64_t>({2, 3}),
                   bytes_of<int32_t>({1, 2}), bytes_of<int64_t>({0, 4, 0, 1, 2}));
  const std::string bin = bytes_of<int32_t>({100'277, 1, 2});
  EXPECT_THAT(refusal("a.idx", index), HasSubstr("Name the .bin file"));
  EXPECT_THAT(ids("a.bin", bin), ElementsAre(100'277, 1, 2));
  EXPECT_THAT(refusal("a.bin", bin.substr(0, 8)), HasSubstr("describes 12 bytes, but it has 8"));
  EXPECT_THAT([&] { ids("a.bin", bin, "uint16"); }, ThrowsMessage<Error>(HasSubstr("its ids are int32")));
}

TEST_F(TokenFileTest, AShardOfLlmCIsReadPastItsHeader) {
  const auto header = [](std::vector<int32_t> numbers) {
    numbers.resize(256);
    return bytes_of(numbers);
  };
  EXPECT_THAT(ids("a.bin", header({20240520, 1, 2}) + bytes_of<uint16_t>({50256, 1})), ElementsAre(50256, 1));
  EXPECT_THAT(ids("a.bin", header({20240801, 7, 2}) + bytes_of<uint32_t>({100'000, 1})), ElementsAre(100'000, 1));
  EXPECT_THAT(refusal("a.bin", header({20240520, 1, 9}) + "abcd"), HasSubstr("promises 9 ids"));
  EXPECT_THAT(refusal("a.bin", header({20240326, 3}) + "abcd"), HasSubstr("not a shard of tokens"));
}

TEST_F(TokenFileTest, ReadsFromAnyPosition) {
  TokenFile file(scratch_.write("a.npy", npy("<i4", "(4,)", bytes_of<int32_t>({5, 6, 7, 8}))), 256, 1);
  std::vector<int64_t> two(2);
  file.read(2, two);
  EXPECT_THAT(two, ElementsAre(7, 8));
  file.read(1, two);
  EXPECT_THAT(two, ElementsAre(6, 7));
}

TEST_F(TokenFileTest, RefusesWhatIsMissingOrTooShort) {
  EXPECT_THAT(refusal(scratch_.path("missing.txt")), HasSubstr("No such file"));
  EXPECT_THAT(refusal(scratch_.path("")), HasSubstr("folder"));
  EXPECT_THAT(refusal("a.txt", ""), HasSubstr("empty"));
  EXPECT_THAT(refusal("a.txt", "ab"), AllOf(HasSubstr("has 2 tokens"), HasSubstr("take 3")));
  EXPECT_EQ(refusal("a.txt", "abc"), "accepted");
}

TEST_F(TokenFileTest, NamesTheFirstIdOutsideTheVocabulary) {
  std::vector<uint16_t> late(100'000, 7);
  late.back() = 256;
  EXPECT_THAT(refusal("a.bin", bytes_of(late)), HasSubstr("token 99999 has id 256"));
  EXPECT_THAT(refusal("a.npy", npy("<i2", "(3,)", bytes_of<int16_t>({1, -100, 2}))), HasSubstr("token 1 has id -100"));
  EXPECT_THAT(refusal("a.npy", npy("<u8", "(3,)", bytes_of<uint64_t>({1, UINT64_MAX, 2}))),
              HasSubstr("18446744073709551615"));
}

TEST_F(TokenFileTest, RefusesWhatWouldBeMisread) {
  EXPECT_THAT(refusal("a.npy", npy("<f4", "(3,)", bytes_of<float>({1, 2, 3}))), HasSubstr("floating-point"));
  EXPECT_THAT(refusal("a.npy", npy("|O", "(3,)", "abc")), HasSubstr("token ids are integers"));
  EXPECT_THAT(refusal("a.npy", npy("|u1", "(2, 2)", "abcd", true)), HasSubstr("column by column"));
  EXPECT_THAT(refusal("a.npy", npy("|u1", "(3,)", "abcd")), HasSubstr("one array"));
  EXPECT_THAT(refusal("a.npy", npy("<i8", "(4611686018427387904, 4)", "")), HasSubstr("damaged"));
  EXPECT_THAT(refusal("a.npy", "1 2 3 4"), HasSubstr("numpy.save"));
  EXPECT_THAT(refusal("a.bin", "abcdefg"), HasSubstr("odd"));
  EXPECT_THAT(refusal("a.bin", bytes_of(std::vector<int32_t>(100, 7))), HasSubstr("wider"));
  EXPECT_THAT(refusal("a.bin", std::string(300, 'a')), HasSubstr("holds text"));
  EXPECT_THAT(refusal("a.txt", bytes_of(std::vector<char16_t>(300, u'a'))), HasSubstr("UTF-16"));
  EXPECT_THAT(refusal("a.npz", "PK\3\4 and so on"), HasSubstr("archive"));
}

TEST_F(TokenFileTest, RefusesANpyFileCutAtAnyByte) {
  const std::string whole = npy("<u2", "(4,)", bytes_of<uint16_t>({1, 2, 3, 4}));
  EXPECT_EQ(refusal("a.npy", whole), "accepted");
  for (size_t size = kNpyMagic.size(); size < whole.size(); ++size) {
    EXPECT_THAT(refusal("a.npy", whole.substr(0, size)), HasSubstr("cut short")) << size;
  }
}

}  // namespace
}  // namespace pipewright::cli
