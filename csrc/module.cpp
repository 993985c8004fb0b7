// The Python binding. It checks the sizes of arrays. Whoever records a program keeps alive what it was given.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <stdexcept>
#include <tuple>

#include "arrays.h"
#include "branches.h"
#include "dispatch.h"
#include "machine.h"
#include "program.h"
#include "text_index.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace saguaro {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// The rules of ops/rules.py, and a batch, as the tuples that they are.
using Optional = std::optional<Vector>;
using AttendingFields =
    std::tuple<int, float, int, bool, Optional, Optional, Optional, float, Optional, float, int, int>;
using RoutingFields = std::tuple<int, bool, bool, float, Optional, Optional>;
using DeltaFields = std::tuple<Vector, Vector, Vector, Vector, float, int, bool>;
using EncodingFields = std::tuple<Number, int, int, bool, int, int, Grouping>;
using GroupFields = std::tuple<int, Number>;  // its inputs, and the type of its scale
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
    return std::tuple(m.encoding, m.outputs, m.inputs, m.stored_inputs, m.group_inputs, !m.order);
  };
  const auto is_like_first = [&](const Matrix& matrix) { return format(matrix) == format(bank[0]); };
  if (bank.size() != experts || !std::all_of(bank.begin(), bank.end(), is_like_first)) {
    throw std::invalid_argument("experts differ in shape or format");
  }
}

bool has_valid_groups(const Matrix& matrix) {
  if (matrix.encoding.grouping == Grouping::kNone) return matrix.group_inputs == 0 && !matrix.order;
  const auto is_input_or_gap = [&](int input) { return input >= -1 && input < matrix.inputs; };
  const int least_bytes = matrix.encoding.grouping == Grouping::kFloats ? 4 : 2;
  return matrix.group_inputs > 0 && matrix.group_inputs % kPieceInputs == 0 &&
         bytes_of(matrix.group_number) >= least_bytes &&
         (!matrix.order || std::all_of(matrix.order, matrix.order + matrix.stored_inputs, is_input_or_gap));
}

// Checks that the arrays have the sizes that the kernels will assume.
void make_matrix(Matrix* self, const Array<const uint8_t, 2>& panels, const Optional& bias,
                 const EncodingFields& fields, int outputs, int inputs, const std::vector<uint8_t>& levels,
                 float factor_step, float factor_first, const Optional& channel_scales,
                 const std::optional<Indices>& order, const GroupFields& group) {
  const auto encoding = rule_of<Encoding>(fields);
  if (std::count(std::begin(kEncodings), std::end(kEncodings), encoding) == 0)
    throw std::invalid_argument("no kernel has this encoding");
  Matrix matrix{panels.data(),        data_or_null(bias), encoding, outputs,     inputs,
                int(panels.shape(0)), panels.shape(1),    {},       factor_step, factor_first};
  matrix.channel_scales = data_or_null(channel_scales);
  matrix.stored_inputs = order ? order->size() : inputs;
  matrix.order = order ? order->data() : nullptr;
  std::tie(matrix.group_inputs, matrix.group_number) = group;
  const auto fits_panels = [&](const Optional& own) { return !own || own->size() == size_t(matrix.panels) * kLanes; };
  const Product product = kernels_portable.product(encoding);
  const bool has_whole_steps = !encoding.factor_bits || inputs % product.step_inputs == 0;
  if (outputs < 1 || inputs < 1 || !has_whole_steps || levels.size() > sizeof(matrix.levels) ||
      matrix.panels != ceil_div(outputs, kStripPanels * kLanes) * kStripPanels || !has_valid_groups(matrix) ||
      matrix.panel_bytes != product.panel_bytes(matrix) || !fits_panels(bias) || !fits_panels(channel_scales)) {
    throw std::invalid_argument("the arrays do not have the matrix's size");
  }
  std::copy(levels.begin(), levels.end(), matrix.levels);
  new (self) Matrix(matrix);
}

void bind_data(nb::module_& module) {
  nb::enum_<Number>(module, "Number")
      .value("float32", Number::kFloat32)
      .value("float16", Number::kFloat16)
      .value("bfloat16", Number::kBFloat16)
      .value("power_of_two", Number::kPowerOfTwo)
      .value("int8", Number::kInt8)
      .value("float8", Number::kFloat8);
  nb::enum_<Grouping>(module, "Grouping")
      .value("none", Grouping::kNone)
      .value("integers", Grouping::kIntegers)
      .value("floats", Grouping::kFloats);
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", make_matrix, "panels"_a, "bias"_a.none(), "encoding"_a, "outputs"_a, "inputs"_a, "levels"_a,
           "factor_step"_a, "factor_first"_a, "channel_scales"_a.none(), "order"_a.none(), "group"_a,
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 10>(), nb::keep_alive<1, 11>())
      .def_ro("outputs", &Matrix::outputs)
      .def_ro("inputs", &Matrix::inputs);
  nb::class_<Cache>(module, "Cache")
      .def("__init__",
           [](Cache* self, Number number, int slots, int kv_heads, int dim) {
             const bool is_known = number == Number::kFloat32 || number == Number::kFloat16 || number == Number::kInt8;
             if (!is_known || slots < 0 || kv_heads < 1 || dim < 1) throw std::invalid_argument("bad cache");
             new (self) Cache{nullptr, number, slots, kv_heads, dim, ceil_div(dim, kLanes) * kLanes};
           })
      .def_prop_ro("bytes", &Cache::bytes)
      .def(
          "place",
          [](Cache& self, const Array<uint8_t, 1>& data) {
            if (data.size() < self.bytes()) throw std::invalid_argument("too little memory for the cache");
            self.data = data.data();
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
      .def_prop_ro("floats", &Memory::floats)
      .def(
          "place",
          [](Memory& self, const Array<float, 1>& data) {
            if (data.size() < self.floats()) throw std::invalid_argument("too little memory for the states");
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
      .def("store", [](Program& self, Value qkv, Value cos_sin, const Cache& cache,
                       const AttendingFields& rule) { self.store(qkv, cos_sin, cache, rule_of<Attending>(rule)); })
      .def("convolve_block",
           [](Program& self, Value x, Value changes, const Vector& taps, Value out) {
             self.convolve_block(x, changes, taps.data(), taps.size() / x.width, out);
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
      .def(
          "run",
          [](Program& self, const Machine& on, const TablesFields& whole, const TablesFields& recent,
             const Indices& outputs, Value result, const Array<float, 2>& destination,
             const std::optional<Array<const bool, 1>>& shortlist) {
            Pass pass{tables_of(whole), tables_of(recent), {outputs.data(), outputs.size()}};
            if (shortlist) pass.shortlist = {shortlist->data(), shortlist->size()};
            const size_t rows = result.outputs_only ? pass.outputs.size() : pass.whole.rows.size();
            if (destination.shape(0) != rows || destination.shape(1) != size_t(result.width)) {
              throw std::invalid_argument("the destination does not have the result's shape");
            }
            const nb::gil_scoped_release unlocked;
            self.run(*on.pool, pass, result, destination.data());
          },
          "machine"_a, "whole"_a, "recent"_a, "outputs"_a, "result"_a, "destination"_a, "shortlist"_a = nb::none());
}

}  // namespace
}  // namespace saguaro

NB_MODULE(_native, module) {
  using namespace saguaro;
  // An engine that is still open when the interpreter exits is no leak.
  nb::set_leak_warnings(false);
  module.attr("LANES") = kLanes;
  module.attr("STRIP_PANELS") = kStripPanels;
  module.def("rest", Pool::rest);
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
  nb::class_<TextIndex>(module, "TextIndex")
      .def(nb::init<>())
      .def_ro_static("LONGEST", &TextIndex::kLongest)
      .def("__len__", &TextIndex::size)
      .def("extend", [](TextIndex& self, const std::vector<int32_t>& tokens) { self.extend(tokens); })
      .def("continuations", [](const TextIndex& self, const std::vector<int32_t>& context) {
        std::vector<std::tuple<int, int>> found;
        for (const auto [token, length] : self.continuations(context)) found.emplace_back(token, length);
        return found;
      });
  nb::class_<Machine>(module, "Machine", nb::is_weak_referenceable())
      .def(nb::init<const std::string&, int, std::vector<int>>())
      .def("copy_slots", &Machine::copy_slots, Unlocked())
      .def("copy_states", &Machine::copy_states, Unlocked())
      .def("fold", &Machine::fold, Unlocked())
      .def("penalize", &Machine::penalize, Unlocked())
      .def("spread", &Machine::spread, Unlocked())
      .def("cutoffs", &Machine::cutoffs, Unlocked())
      .def("normalizers", &Machine::normalizers, Unlocked())
      .def("draw", &Machine::draw, Unlocked());
  bind_data(module);
  bind_program(module);
}
