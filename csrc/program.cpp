// The ops in which rows do not see one another, and the replay.
#include "program.h"

#include <algorithm>
#include <cmath>

namespace saguaro {

void Program::append(Value out, std::function<void()> step) {
  if (out.buffer >= int(buffers_.size())) buffers_.resize(out.buffer + 1);
  steps_.push_back(std::move(step));
}

Rows Program::rows_of(Value value) {
  const int count = value.outputs_only ? pass_.outputs.size() : pass_.whole.rows.size();
  if (value.buffer == result_buffer_) return {destination_, size_t(value.width), 0, count};
  return rows_in(buffers_[value.buffer], count, value.width);
}

void Program::embed(const Matrix& table, int first, Value out) {
  append(out, [=, this, product = kernels_.product(table.encoding)] {
    each_row(out, [&](int row, float* to) {
      const int channel = pass_.whole.rows[row].token - first;
      if (channel >= 0 && channel < table.outputs) {
        product.read_channel(table, channel, to);
      } else {
        std::fill_n(to, out.width, 0.0f);
      }
    });
  });
}

void Program::rotary(const float* frequencies, float scale, Value out) {
  append(out, [=, this] {
    each_row(out, [&](int row, float* to) {
      const int half = out.width / 2;
      for (int i = 0; i < half; ++i) {
        const float angle = float(pass_.whole.rows[row].position) * frequencies[i];
        to[i] = std::cos(angle) * scale;
        to[half + i] = std::sin(angle) * scale;
      }
    });
  });
}

void Program::add(Value a, Value b, Value out) {
  append(out, [=, this] {
    const Rows left = rows_of(a), right = rows_of(b);
    each_row(out, [&](int row, float* to) { kernels_.add(left[row], right[row], to, out.width); });
  });
}

void Program::multiply(Value a, Value b, Value out) {
  append(out, [=, this] {
    const Rows left = rows_of(a), right = rows_of(b);
    each_row(out, [&](int row, float* to) {
      for (int i = 0; i < out.width; ++i) to[i] = left[row][i] * right[row][b.width == 1 ? 0 : i];
    });
  });
}

void Program::scale(Value x, float factor, Value out) {
  append(out, [=, this] {
    const Rows from = rows_of(x);
    each_row(out, [&](int row, float* to) {
      std::transform(from[row], from[row] + x.width, to, [factor](float number) { return number * factor; });
    });
  });
}

void Program::columns(Value x, int first, Value out) {
  append(out, [=, this] {
    const Rows from = rows_of(x);
    each_row(out, [&](int row, float* to) { std::copy_n(from[row] + first, out.width, to); });
  });
}

void Program::join(Value a, Value b, Value out) {
  append(out, [=, this] {
    const Rows left = rows_of(a), right = rows_of(b);
    each_row(out, [&](int row, float* to) { std::copy_n(right[row], b.width, std::copy_n(left[row], a.width, to)); });
  });
}

void Program::norm(Value x, const float* weight, int width, float eps, Value out) {
  append(out, [=, this] {
    const Rows from = rows_of(x);
    each_row(out, [&](int row, float* to) {
      for (int at = 0; at < out.width; at += width) kernels_.norm(from[row] + at, weight, eps, to + at, width);
    });
  });
}

void Program::activate(Value x, const Activation& rule, Value out) {
  append(out, [=, this] {
    const Rows from = rows_of(x);
    each_row(out, [&](int row, float* to) { kernels_.activate(rule, from[row], to, out.width); });
  });
}

void Program::gate(Value gate_up, const Activation& rule, Value out) {
  append(out, [=, this] {
    const Rows from = rows_of(gate_up);
    each_row(out, [&](int row, float* to) { kernels_.gate(rule, from[row], to, out.width); });
  });
}

void Program::outputs(Value x, Value out) {
  append(out, [=, this] {
    const Rows from = rows_of(x);
    each_row(out, [&](int row, float* to) { std::copy_n(from[pass_.outputs[row]], out.width, to); });
  });
}

void Program::visit(Value x, std::function<void(Rows)> visitor) {
  append(x, [=, this] { visitor(rows_of(x)); });
}

void Program::linear(Value x, const Matrix& matrix, Value out) {
  last_product_ = steps_.size();
  append(out, [=, this, step = last_product_, product = kernels_.product(matrix.encoding)] {
    const Rows from = rows_of(x);
    const Group all{&matrix, 0, from.count};
    const auto prepare = [&](int first, int count, uint8_t* to) {
      product.prepare(matrix, {from.data, from.stride, first, count}, to);
    };
    const bool is_shortlisted = step == last_product_ && pass_.shortlist.size() * kStripPanels == size_t(matrix.panels);
    if (is_shortlisted) return products_.multiply_some(*pool_, product, all, pass_.shortlist, prepare, rows_of(out));
    products_.multiply(*pool_, product, {&all, 1}, prepare, rows_of(out));
  });
}

void Program::experts(Value x, Value scores, const Experts& experts, Value out) {
  append(out, [=, this] { mixture_.run(kernels_, *pool_, experts, rows_of(x), rows_of(scores), rows_of(out)); });
}

void Program::run(Pool& pool, const Pass& pass, Value result, float* destination) {
  check(pass, limits_);
  const Pool::Turn turn = pool.take_turn();
  pool_ = &pool;
  pass_ = pass;
  sequences_.clear();
  destination_ = destination;
  for (size_t step = 0; step < steps_.size(); ++step) {
    // Earlier values may have used the result's buffer.
    result_buffer_ = step + 1 == steps_.size() ? result.buffer : -1;
    steps_[step]();
  }
}

}  // namespace saguaro
