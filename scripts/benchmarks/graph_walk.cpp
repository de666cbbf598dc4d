// Python sees the shapes of only those arrays that it holds, and a gradient's graph is mostly others.

#include <sstream>
#include <unordered_set>

#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "mlx/transforms.h"

using namespace mlx::core;

// Inputs come before the arrays that are made from them.
static void collect(const array& x, std::unordered_set<std::uintptr_t>& seen, std::vector<array>& pending) {
  if (x.status() != array::Status::unscheduled || !seen.insert(x.outputs()[0].id()).second) return;
  for (auto& input : x.inputs()) collect(input, seen, pending);
  pending.push_back(x);
}

static void print(std::ostream& out, const std::vector<array>& arrays) {
  for (auto& x : arrays) {
    out << x.id() << ' ' << x.itemsize();
    for (int size : x.shape()) out << ' ' << size;
    out << ',';
  }
  out << ';';
}

static void fill_with_ones(array x) {
  x.copy_shared_buffer(array(1, x.dtype()), Strides(x.ndim(), 0), {true, x.size() <= 1, x.size() <= 1}, 1);
  x.set_status(array::Status::available);
}

// Stands for `eval`, and returns a line for each operation: "name;inputs;outputs;axes of a transpose".
// Floats become ones that take no memory. Integers steer the host's code, so they are really computed.
extern "C" const char* pretend_eval(const array** roots, int count) {
  std::unordered_set<std::uintptr_t> seen;
  std::vector<array> pending, integers;
  for (int i = 0; i < count; i++) collect(*roots[i], seen, pending);

  std::ostringstream out;
  for (auto& x : pending) {
    out << x.primitive().name() << ';';
    print(out, x.inputs());
    print(out, x.outputs());
    if (std::string(x.primitive().name()) == "Transpose")
      for (int axis : static_cast<Transpose&>(x.primitive()).state()) out << axis << ' ';
    out << '\n';
  }
  for (auto& x : pending) {
    if (issubdtype(x.dtype(), inexact)) {
      for (auto& output : x.outputs()) fill_with_ones(output);
      x.detach();
    } else {
      integers.push_back(x);
    }
  }
  eval(integers);
  static std::string lines;
  return (lines = out.str()).c_str();
}
