// Every change to a graph goes through a builder, which keeps each value pointing at the node that makes it.
//
// The tracer only adds. A pass takes the nodes out and appends them again, less those that it drops and with those that
// it adds in between. Values keep their numbers throughout, so the results of the graph need no updating.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/graph.h"

namespace pipewright {

class GraphBuilder {
 public:
  explicit GraphBuilder(Graph& graph) : graph_(graph) {}

  // These two make new values, and add to the graph's structure digest. A node gets an output for each type that is
  // present, and kNoValue for each that is not.
  ValueId add_source(Value::Source source, int index, TensorType type, int ordinal = 0);
  const Node& add_node(Node node, std::span<const std::optional<TensorType>> output_types);

  // Removes the nodes from `first` on, and returns them. Their outputs have no producer until they are appended again.
  std::vector<Node> take_nodes(size_t first = 0);
  // Appends a node whose outputs are values of the graph already.
  void append(Node node);
  // Puts `node` in the place and the region of the node at `index`. Whichever nodes made its outputs so far no longer
  // do.
  void replace(int index, Node node);
  // Has the node that makes `value` make a new value in its place, and returns that. A node that makes `value` from it
  // must be added before any user.
  ValueId reroute(ValueId value);

 private:
  void set_producer(const Node& node, int index);

  Graph& graph_;
};

}  // namespace pipewright
