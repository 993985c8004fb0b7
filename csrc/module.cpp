// The Python binding. ops/cpu.py is its only caller; it checks shapes, and keeps alive what a program was given.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>
#include <tuple>

#include "branches.h"
#include "dispatch.h"
#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace saguaro {
namespace {

template <typename T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using Indices = Array<const int32_t, 1>;
using Logits = nb::ndarray<const float, nb::ndim<2>, nb::device::cpu>;  // rows may be strided
using WritableLogits = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

void check_copies(const std::vector<int>& from, const std::vector<int>& to, int limit) {
  if (from.size() != to.size() || !all_below(from, limit) || !all_below(to, limit)) {
    throw std::out_of_range("a copy names a slot or state that does not exist");
  }
}

// An instruction set and the threads that run it.
struct Machine {
  const Kernels* kernels = nullptr;
  std::unique_ptr<Pool> pool;

  Machine(const Machine&) = delete;
  Machine(const std::string& isa, int threads, std::vector<int> cores) {
    for (const auto& [name, table] : supported_kernels()) {
      if (name == isa) kernels = table;
    }
    if (!kernels) throw std::invalid_argument("this CPU does not run " + isa);
    pool = std::make_unique<Pool>(threads, std::move(cores));
  }

  template <typename Rows, typename Body>
  void each_row(const Rows& logits, size_t rules, Body body) {
    if (logits.stride(1) != 1 || logits.shape(0) != rules) throw std::invalid_argument("bad logits");
    const Pool::Turn turn = pool->take_turn();
    pool->for_each(rules, [&](int row) { body(row, logits.data() + row * logits.stride(0)); });
  }

  void copy_slots(const std::vector<Cache>& layers, const std::vector<int>& from, const std::vector<int>& to) {
    for (const Cache& layer : layers) check_copies(from, to, layer.slots);
    const Pool::Turn turn = pool->take_turn();
    pool->for_each(layers.size(), [&](int layer) {
      for (size_t i = 0; i < from.size(); ++i) kernels->copy_slot(layers[layer], from[i], to[i]);
    });
  }

  void copy_states(const std::vector<Memory>& layers, const std::vector<int>& from, const std::vector<int>& to) {
    for (const Memory& layer : layers) check_copies(from, to, layer.state_count);
    const Pool::Turn turn = pool->take_turn();
    pool->for_each(layers.size(), [&](int layer) {
      float* states = layers[layer].states;
      const size_t size = layers[layer].state_floats();
      for (size_t i = 0; i < from.size(); ++i) std::memmove(states + to[i] * size, states + from[i] * size, 4 * size);
    });
  }

  void fold(const std::vector<Memory>& layers, int state, int position, const std::vector<int>& slots) {
    for (const Memory& layer : layers) {
      if (position < 0 || !is_below(state, layer.state_count) || !all_below(slots, layer.slots)) {
        throw std::out_of_range("the path names a slot or state that does not exist");
      }
    }
    const Pool::Turn turn = pool->take_turn();
    pool->for_each(layers.size(),
                   [&](int layer) { kernels->fold(layers[layer], state, position, slots.data(), slots.size()); });
  }

  void penalize(const WritableLogits& logits, const Array<const int64_t, 1>& owners,
                const Array<const int64_t, 2>& paths, const Array<const int32_t, 2>& tokens,
                const Array<const float, 2>& counts, const Array<const float, 2>& amounts) {
    const size_t depth = paths.shape(1), width = tokens.shape(1);
    each_row(logits, owners.size(), [&](int row, float* x) {
      const int64_t owner = owners(row);
      saguaro::penalize({x, logits.shape(1)}, {amounts(owner, 0), amounts(owner, 1), amounts(owner, 2)},
                        {tokens.data() + owner * width, width}, counts.data() + owner * width,
                        {paths.data() + row * depth, depth});
    });
  }

  std::vector<float> cutoffs(const Logits& logits,
                             const std::vector<std::tuple<double, int, double, double>>& filters) {
    std::vector<float> floors(filters.size());
    each_row(logits, filters.size(), [&](int row, const float* x) {
      const auto [temperature, top_k, top_p, min_p] = filters[row];
      floors[row] = kernels->cutoff(x, logits.shape(1), {temperature, top_p, min_p, top_k});
    });
    return floors;
  }

  std::vector<double> normalizers(const Logits& logits, const std::vector<std::tuple<double, float>>& rules) {
    std::vector<double> found(rules.size());
    each_row(logits, rules.size(), [&](int row, const float* x) {
      const auto [temperature, floor] = rules[row];
      found[row] = kernels->normalizer(x, logits.shape(1), temperature, floor);
    });
    return found;
  }

  void draw(const Logits& logits, const Array<const double, 1>& temperatures, const Array<const double, 1>& floors,
            const Array<const uint64_t, 1>& keys, const Array<int64_t, 2>& tokens, const Array<float, 2>& scores) {
    const int count = tokens.shape(1);
    each_row(logits, keys.size(), [&](int row, const float* x) {
      const Draw rule{temperatures(row), float(floors(row)), keys(row)};
      kernels->draw(x, logits.shape(1), rule, count, tokens.data() + row * count, scores.data() + row * count);
    });
  }
};

// The rules of ops/rules.py, and a batch, as the tuples that they are.
using Optional = std::optional<Vector>;
using AttendingFields = std::tuple<int, float, int, bool, Optional, Optional, Optional, float, Optional, float, int>;
using RoutingFields = std::tuple<int, bool, bool, float, Optional, Optional>;
using DeltaFields = std::tuple<Vector, Vector, Vector, Vector, float, int, bool>;
using TablesFields = std::tuple<Array<const int32_t, 2>, Indices, Indices, int>;

const float* data_or_null(const Optional& vector) { return vector ? vector->data() : nullptr; }

template <typename T>
T plain(T field) {
  return field;
}
const float* plain(const Vector& field) { return field.data(); }
const float* plain(const Optional& field) { return data_or_null(field); }

template <typename Rule, typename Fields>
Rule rule_of(const Fields& fields) {
  return std::apply([](const auto&... field) { return Rule{plain(field)...}; }, fields);
}

Tables tables_of(const TablesFields& fields) {
  const auto& [rows, pages, slots, page_size] = fields;
  if (rows.shape(1) * sizeof(int32_t) != sizeof(Row)) throw std::invalid_argument("bad rows");
  const Row* first = reinterpret_cast<const Row*>(rows.data());
  return {{first, rows.shape(0)}, {pages.data(), pages.size()}, {slots.data(), slots.size()}, page_size};
}

void check_format(const Bank& bank, size_t experts) {
  const auto format = [](const Matrix& m) {
    return std::tie(m.storage, m.block, m.has_offset, m.wide_scales, m.outputs, m.inputs);
  };
  const auto is_like_first = [&](const Matrix& matrix) { return format(matrix) == format(bank[0]); };
  if (bank.size() != experts || !std::all_of(bank.begin(), bank.end(), is_like_first)) {
    throw std::invalid_argument("experts differ in shape or format");
  }
}

void bind_data(nb::module_& module) {
  nb::enum_<Storage>(module, "Storage")
      .value("float32", Storage::kFloat32)
      .value("float16", Storage::kFloat16)
      .value("bfloat16", Storage::kBFloat16)
      .value("int8", Storage::kInt8)
      .value("int4", Storage::kInt4);
  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const Array<const uint8_t, 2>& panels, const std::optional<Vector>& bias, Storage storage,
             int block, bool has_offset, bool wide_scales, int outputs, int inputs) {
            const int padded = (inputs + kInputAlignment - 1) / kInputAlignment * kInputAlignment;
            new (self)
                Matrix{panels.data(), data_or_null(bias),   storage, block,          has_offset, wide_scales, outputs,
                       inputs,        int(panels.shape(0)), padded,  panels.shape(1)};
          },
          "panels"_a, "bias"_a.none(), "storage"_a, "block"_a, "has_offset"_a, "wide_scales"_a, "outputs"_a, "inputs"_a,
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs);
  nb::class_<Cache>(module, "Cache")
      .def(
          "__init__",
          [](Cache* self, const Array<uint8_t, 1>& data, bool half, int slots, int kv_heads, int dim, int padded) {
            new (self) Cache{data.data(), half, slots, kv_heads, dim, padded};
          },
          nb::keep_alive<1, 2>())
      .def_ro("kv_heads", &Cache::kv_heads)
      .def_ro("head_dim", &Cache::head_dim);
  nb::class_<Memory>(module, "Memory")
      .def("__init__",
           [](Memory* self, int states, int slots, int channels, int taps, int heads, int key_dim, int value_dim) {
             if (taps > kMostTaps) throw std::invalid_argument("too many taps");
             new (self) Memory{nullptr, nullptr, states, slots, channels, taps, heads, key_dim, value_dim};
           })
      .def_prop_ro(
          "floats",
          [](const Memory& self) { return self.state_count * self.state_floats() + self.slots * self.log_floats(); })
      .def(
          "place",
          [](Memory& self, const Array<float, 1>& data) {
            self.states = data.data();
            self.logs = self.states + self.state_count * self.state_floats();
          },
          nb::keep_alive<1, 2>())
      .def_ro("channels", &Memory::channels)
      .def_ro("heads", &Memory::heads)
      .def_ro("value_dim", &Memory::value_dim);
  nb::enum_<Curve>(module, "Curve")
      .value("silu", Curve::kSilu)
      .value("gelu", Curve::kGelu)
      .value("sigmoid", Curve::kSigmoid)
      .value("tanh", Curve::kTanh);
  nb::class_<Activation>(module, "Activation").def(nb::init<Curve, float, float, float>());
  nb::class_<Value>(module, "Value", nb::is_weak_referenceable())
      .def(nb::init<int, int, bool>())
      .def_ro("width", &Value::width)
      .def_ro("outputs_only", &Value::outputs_only);
}

void bind_program(nb::module_& module) {
  nb::class_<Program>(module, "Program")
      .def("__init__", [](Program* self, const Machine& on) { new (self) Program(*on.kernels); })
      .def("embed", &Program::embed)
      .def("rotary", [](Program& self, const Vector& frequencies, float scale,
                        Value out) { self.rotary(frequencies.data(), scale, out); })
      .def("add", &Program::add)
      .def("multiply", &Program::multiply)
      .def("scale", &Program::scale)
      .def("join", &Program::join)
      .def("columns", &Program::columns)
      .def("norm", [](Program& self, Value x, const Vector& weight, float eps,
                      Value out) { self.norm(x, weight.data(), weight.size(), eps, out); })
      .def("linear", &Program::linear)
      .def("activate", &Program::activate)
      .def("gate", &Program::gate)
      .def("experts",
           [](Program& self, Value x, Value scores, const std::vector<Bank>& gate_up, const Bank& down,
              const RoutingFields& routing, const Activation& activation, Value out) {
             for (const Bank& bank : gate_up) check_format(bank, scores.width);
             check_format(down, scores.width);
             self.experts(x, scores, {gate_up, down, rule_of<Routing>(routing), activation}, out);
           })
      .def("attention", [](Program& self, Value qkv, Value cos_sin, const Cache& cache, const AttendingFields& rule,
                           Value out) { self.attention(qkv, cos_sin, cache, rule_of<Attending>(rule), out); })
      .def(
          "convolve",
          [](Program& self, Value x, const Memory& memory, const Vector& taps, const Optional& bias, Value out) {
            self.convolve(x, memory, taps.data(), data_or_null(bias), out);
          },
          "x"_a, "memory"_a, "taps"_a, "bias"_a.none(), "out"_a)
      .def("delta_net", [](Program& self, Value x, const Memory& memory, const DeltaFields& rule,
                           Value out) { self.delta_net(x, memory, rule_of<DeltaRule>(rule), out); })
      .def("outputs", &Program::outputs)
      .def("visit",
           [](Program& self, Value x, nb::callable visitor) {
             self.visit(x, [=](Rows rows) {
               const nb::gil_scoped_acquire locked;
               const nb::ndarray<nb::numpy, float> view(rows.data, {size_t(rows.count), size_t(x.width)}, nb::handle(),
                                                        {int64_t(rows.stride), 1});
               visitor(nb::cast(view, nb::rv_policy::reference));
             });
           })
      .def("run", [](Program& self, const Machine& on, const TablesFields& whole, const TablesFields& recent,
                     const Indices& outputs, Value result, const Array<float, 2>& destination) {
        const Pass pass{tables_of(whole), tables_of(recent), {outputs.data(), outputs.size()}};
        const nb::gil_scoped_release unlocked;
        self.run(*on.pool, pass, result, destination.data());
      });
}

}  // namespace
}  // namespace saguaro

NB_MODULE(_native, module) {
  using namespace saguaro;
  // An engine that is still open when the interpreter exits is no leak.
  nb::set_leak_warnings(false);
  module.attr("LANES") = kLanes;
  module.attr("STRIP_PANELS") = kStripPanels;
  module.attr("INPUT_ALIGNMENT") = kInputAlignment;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& entry : supported_kernels()) names.push_back(entry.first);
    return names;
  });
  module.def("choose", [](const Array<const double, 1>& scores, const Array<const int64_t, 1>& groups,
                          const Array<const int64_t, 1>& quotas, const Array<bool, 1>& chosen) {
    if (groups.size() != scores.size() || chosen.size() != scores.size()) throw std::invalid_argument("bad groups");
    choose({scores.data(), scores.size()}, groups.data(), {quotas.data(), quotas.size()}, chosen.data());
  });
  nb::class_<Machine>(module, "Machine", nb::is_weak_referenceable())
      .def(nb::init<const std::string&, int, std::vector<int>>())
      .def("copy_slots", &Machine::copy_slots, Unlocked())
      .def("copy_states", &Machine::copy_states, Unlocked())
      .def("fold", &Machine::fold, Unlocked())
      .def("penalize", &Machine::penalize, Unlocked())
      .def("cutoffs", &Machine::cutoffs, Unlocked())
      .def("normalizers", &Machine::normalizers, Unlocked())
      .def("draw", &Machine::draw, Unlocked());
  bind_data(module);
  bind_program(module);
}
