#include "scheduler/picture.h"

#include <gmock/gmock.h>

#include "scheduler/markup.h"

namespace pipewright {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using enum Action::Kind;

Picture small_picture() {
  return {
      .rows = {{"a", {{{kForward, 0, 0}, 0, 1}, {{kBackward, 0, 0}, 4, 6}}},
               {"b", {{{kForward, 1, 0}, 1, 2}, {{kBackwardInput, 1, 0}, 2, 4}, {{kBackwardWeights, 1, 0}, 4, 5}}}}};
}

TEST(Markup, KeepsTextAsText) {
  EXPECT_EQ(escape_markup("<a b=\"c\" d='&'>"), "&lt;a b=&quot;c&quot; d=&#39;&amp;&#39;&gt;");
  EXPECT_EQ(escape_markup("é层🙂"), "é层🙂");
}

TEST(Markup, ReplacesWhatIsNotText) {
  EXPECT_EQ(escape_markup("a\x01z\xE5"), "a\uFFFDz\uFFFD");
  EXPECT_EQ(escape_markup("\xC0\xBC"), "\uFFFD\uFFFD");            // an overlong <
  EXPECT_EQ(escape_markup("\xED\xA0\x80"), "\uFFFD\uFFFD\uFFFD");  // a surrogate
  EXPECT_EQ(escape_markup("\xC3<"), "\uFFFD&lt;");
}

TEST(Picture, TextIsToScale) {
  EXPECT_EQ(to_text(small_picture(), 80), "a  F0          B0---\nb     F0 I0--- W0\n");
  EXPECT_EQ(to_text(small_picture(), 20), std::nullopt);
}

TEST(Picture, SvgPlacesAndNamesEachAction) {
  Picture picture = small_picture();
  picture.title = "<b>";
  picture.length = 9;
  EXPECT_THAT(to_svg(picture), AllOf(HasSubstr("<title>input backward of microbatch 0 on stage 1: 2 to 4</title>"),
                                     HasSubstr(R"(<rect x="270.00" y="64" width="199.00")"), Not(HasSubstr("<b>"))));
}

TEST(Picture, AStepOfNoLengthHasAnAxis) {
  EXPECT_THAT(to_svg({.rows = {{"a", {{{kForward, 0, 0}, 0, 0}}}}}),
              AllOf(HasSubstr(">1</text>"), Not(HasSubstr("nan"))));
}

TEST(Picture, SvgOfAHugeStepStaysSmall) {
  Picture picture{.rows = std::vector<Picture::Row>(64)};
  for (Picture::Row& row : picture.rows) {
    for (int i = 0; i < 10'000; ++i)
      row.actions.push_back({{i % 2 == 0 ? kForward : kBackward, 0, i / 2}, i + 0., i + 1.});
  }
  EXPECT_THAT(to_svg(picture).size(), AllOf(testing::Gt(64 * 900), testing::Lt(1 << 20)));
}

}  // namespace
}  // namespace pipewright
