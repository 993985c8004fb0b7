// What every instruction set provides: the data that kernels see, and the table of kernels.
//
// A kernel is single-threaded and computes the part of an output that it is told to. The order of
// every sum is fixed by the shapes alone, so a row gets the same bits whatever runs beside it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "encodings.h"

namespace saguaro {

// Lanes in a logical vector on every instruction set, so that all share one memory layout.
constexpr int kLanes = 16;
// A panel holds kLanes output channels. A product reads this many panels side by side.
constexpr int kStripPanels = 2;
// Quantised weights are unpacked for this many inputs at a time.
constexpr int kPieceInputs = 32;

// For the few functions that kernels share. Inlined, no instruction set can be handed another's copy.
#define SAGUARO_LAYOUT __attribute__((always_inline))

// A packed weight matrix. ops/cpu_layout.py writes the layout and describes it.
struct Matrix {
  const uint8_t* data;
  const float* bias;  // null, or one value for each padded output
  Encoding encoding;
  int outputs, inputs;
  int panels;
  size_t panel_bytes;
  uint8_t levels[16];               // what each code stands for, plus the zero point
  float factor_step, factor_first;  // a factor that is stored as n is first + n * step
  const float* channel_scales;      // null, or a factor for each padded output
  int stored_inputs;                // the inputs, and any gaps in `order`
  // The rest is for encodings with a grouping.
  const int32_t* order;  // null, or the input that each stored weight multiplies; -1 for none
  int group_inputs;
  Number group_number;  // of a group's scale

  // Each lane's scale, and for integers a byte with its zero point.
  SAGUARO_LAYOUT int group_header_bytes() const {
    return kLanes * (bytes_of(group_number) + (encoding.grouping == Grouping::kIntegers));
  }
};

// One token of a batch. kv/batch.py has the same fields in the same order.
struct Row {
  int32_t token, position;
  int32_t slot;        // where its own key and value go
  int32_t pages_at;    // where its page table starts in Batch::pages
  int32_t shared;      // positions below this are found through the page table; in an image, it may pass its own
  int32_t private_at;  // the slots of the remaining positions start here in Batch::slots
  int32_t state;       // its sequence's recurrent state
  int32_t settled;     // positions below this are verified, and go straight into that state
  int32_t save;        // a state that gets a copy of it after this row, or -1
};

struct Batch {
  const Row* rows;
  const int32_t* pages;
  const int32_t* slots;
  int page_size;

  // Where a row finds a position that it sees.
  __attribute__((always_inline)) int slot_at(const Row& row, int position) const {
    if (position >= row.shared) return slots[row.private_at + position - row.shared];
    return pages[row.pages_at + position / page_size] * page_size + position % page_size;
  }
};

// One layer's keys and values: [slot / kLanes][kv head][keys, values][kLanes * padded_dim].
// Keys lie as [dim][slot], so that a lane scores one key; values as [slot][dim].
// In int8, each head's values are followed by float scales: [keys, values][slot].
struct Cache {
  uint8_t* data;
  Number number;  // float32, float16 or int8
  int slots, kv_heads, head_dim, padded_dim;

  SAGUARO_LAYOUT size_t head_bytes() const {
    return 2 * kLanes * (padded_dim * bytes_of(number) + (number == Number::kInt8 ? sizeof(float) : 0));
  }
  SAGUARO_LAYOUT size_t bytes() const { return (size_t(slots) + kLanes - 1) / kLanes * kv_heads * head_bytes(); }
  SAGUARO_LAYOUT uint8_t* head_at(int slot, int kv_head) const {
    return data + (size_t(slot / kLanes) * kv_heads + kv_head) * head_bytes();
  }
};

// ops/rules.py describes these four.
struct Attending {
  int heads;
  float scale;
  int window;
  bool stores;
  const float *query_norm, *key_norm, *value_norm;
  float eps;
  const float* sinks;
  float growth;
  int growth_period;
  int block;

  // The position after the last that a row sees.
  SAGUARO_LAYOUT int horizon(const Row& row) const {
    if (block >= 0) return row.settled + block;
    return row.shared > row.position ? row.shared : row.position + 1;
  }
};

enum class Curve { kSilu, kGelu, kSigmoid, kTanh };

struct Activation {
  Curve curve;
  float slope, limit, shift;
};

struct Routing {
  int chosen;
  bool is_sigmoid, renormalizes;
  float scale;
  const float *selection_bias, *expert_scales;
};

struct DeltaRule {
  const float *taps, *rates, *step_bias, *norm;
  float eps;
  int key_heads;
  bool is_tiled;
};

// Values that share a tile of a delta net's state. A tile then fits the first cache.
constexpr int kTileValues = 2 * kLanes;
constexpr int kMostTaps = 16;

// One recurrent layer's memory. A plain convolution has no heads.
//
// A state is the last inputs as [position % taps][channel], then [head][tile][key][kTileValues].
// A slot logs what an unverified row would add to it: the input, then for each head the key, the
// correction of the values, and the decay.
struct Memory {
  float* states;
  float* logs;
  int state_count, slots;
  int channels, taps, heads, key_dim, value_dim;

  SAGUARO_LAYOUT static size_t padded(int count) { return (count + kTileValues - 1) / kTileValues * kTileValues; }
  SAGUARO_LAYOUT size_t head_floats() const { return key_dim * padded(value_dim); }
  SAGUARO_LAYOUT size_t entry_floats() const { return padded(key_dim) + padded(value_dim) + kLanes; }
  SAGUARO_LAYOUT size_t state_floats() const { return taps * padded(channels) + heads * head_floats(); }
  SAGUARO_LAYOUT size_t log_floats() const { return padded(channels) + heads * entry_floats(); }
  SAGUARO_LAYOUT size_t floats() const { return state_count * state_floats() + slots * log_floats(); }
  SAGUARO_LAYOUT float* input_in_state(int state, int position) const {
    return states + state * state_floats() + (position + taps) % taps * padded(channels);
  }
  SAGUARO_LAYOUT float* head_in_state(int state, int head) const {
    return states + state * state_floats() + taps * padded(channels) + head * head_floats();
  }
  SAGUARO_LAYOUT float* input_in_log(int slot) const { return logs + slot * log_floats(); }
  SAGUARO_LAYOUT float* entry_in_log(int slot, int head) const {
    return input_in_log(slot) + padded(channels) + head * entry_floats();
  }
};

// The rows of a batch that belong to one sequence, in order.
struct Sequence {
  const int* rows;
  int count;
};

struct Filter {
  double temperature, top_p, min_p;
  int top_k;
};

struct Draw {
  double temperature;  // scales the noise; 0 adds none
  float floor;         // lower logits are out
  uint64_t key;
};

// Rows [first, first + count) of a row-major array.
struct Rows {
  float* data;
  size_t stride;
  int first, count;
  float* operator[](int index) const { return data + (first + index) * stride; }
};

// A matrix product, for one encoding. Inputs are first rewritten, one tile of rows at a time.
struct Product {
  int tile_rows;
  int step_inputs;     // inputs are padded to a multiple of this, and a prepared tile lies as [step][row]
  int prepared_bytes;  // of one row in one step
  int weight_bytes;    // of one panel in one step
  void (*prepare)(const Matrix&, Rows tile, uint8_t* prepared);
  // Computes kStripPanels panels, `step` apart from `panel` on, for one prepared tile.
  void (*multiply)(const Matrix&, const uint8_t* prepared, int panel, int step, Rows out);
  void (*read_channel)(const Matrix&, int channel, float* out);

  size_t steps(const Matrix& matrix) const { return (matrix.stored_inputs + step_inputs - 1) / step_inputs; }
  size_t panel_bytes(const Matrix& matrix) const {
    const size_t groups = matrix.group_inputs ? (matrix.stored_inputs - 1) / matrix.group_inputs + 1 : 0;
    return steps(matrix) * weight_bytes + groups * matrix.group_header_bytes();
  }
  size_t row_bytes(const Matrix& matrix) const { return steps(matrix) * prepared_bytes; }
};

struct Kernels {
  Product (*product)(const Encoding&);
  void (*add)(const float* a, const float* b, float* out, int width);
  void (*norm)(const float* x, const float* weight, float eps, float* out, int width);
  void (*activate)(const Activation&, const float* x, float* out, int width);
  void (*gate)(const Activation&, const float* gate_up, float* out, int width);
  void (*add_weighted)(const float* x, float weight, float* sums, int width);
  // Normalises and rotates one row's queries and keys in place, then stores its keys and values.
  void (*rotate_and_store)(const Cache&, const Attending&, const float* cos_sin, int pairs, int slot, float* qkv);
  void (*copy_slot)(const Cache&, int from, int to);
  // Attention of one KV head for rows that share a page table.
  void (*attend)(const Cache&, const Batch&, const Attending&, int kv_head, Rows qkv, Rows out);
  // The causal convolution of the channels [first, end). `taps` lies as [tap][channel], oldest first.
  void (*convolve)(const Memory&, const Batch&, Sequence, const float* taps, int first, int end, Rows x, Rows out);
  // One value head of the delta net. `x` has the op's input, and `convolved` its first channels.
  void (*delta_head)(const Memory&, const Batch&, Sequence, const DeltaRule&, int head, Rows x, Rows convolved,
                     Rows out);
  // Moves accepted rows from the log into a state. The first of them is at `position`.
  void (*fold)(const Memory&, int state, int position, const int* slots, int count);
  float (*cutoff)(const float* logits, int vocab, const Filter&);
  double (*normalizer)(const float* logits, int vocab, double temperature, float floor);
  void (*draw)(const float* logits, int vocab, const Draw&, int count, int64_t* tokens, float* scores);
};

}  // namespace saguaro
