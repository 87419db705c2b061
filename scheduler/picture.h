// A picture shows a step as a timeline, with one row for each rank.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "scheduler/schedule.h"
#include "scheduler/simulator.h"

namespace pipewright {

struct Picture {
  // A chore is work beside the pipeline's, such as the update.
  struct Chore {
    std::string name;
    double start;
    double finish;
  };
  struct Row {
    std::string label;
    std::vector<TimedAction> actions;  // The computations are sorted by start time.
    std::vector<Chore> chores;
  };

  std::string title;
  std::vector<Row> rows;
  // The axis reaches at least this far, so that two pictures can share a scale.
  double length = 0;
  // The unit is written after each time.
  std::string unit;
};

Picture picture_of(const Simulation& simulation);

// Returns one <svg> element, which serves as a file and inside HTML. Where actions are too many or too thin to tell
// apart, each column of pixels shows what runs at its middle, so the size is bounded by the number of rows.
std::string to_svg(const Picture& picture);

// Returns a line such as "F0 F1    B0--- F2" for each row, to show in a terminal. Returns nothing if a line takes more
// than `columns`.
std::optional<std::string> to_text(const Picture& picture, int columns);

}  // namespace pipewright
