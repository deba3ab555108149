// Runs a list of small operations on whole tensors, of any strides: what an update does between
// its programs.
#pragma once
#include <algorithm>
#include <cmath>
#include <type_traits>

#include "threads.h"

// NAME(expression of the operands a, b and c)
#define CALLS(DO)                                                    \
  DO(copy, a)                                                        \
  DO(add, a + b)                                                     \
  DO(sub, a - b)                                                     \
  DO(mul, a * b)                                                     \
  DO(div, a / b)                                                     \
  DO(addcmul, a + b * c)                                             \
  DO(add_square, a * a + b)                                          \
  DO(lerp, std::abs(c) < 0.5f ? a + c * (b - a) : b - (b - a) * (1 - c)) \
  DO(maximum, (a > b) | (a != a) ? a : b)                            \
  DO(minimum, (a < b) | (a != a) ? a : b)                            \
  DO(where, a != 0 ? b : c)                                          \
  DO(eq, a == b)                                                     \
  DO(ne, a != b)                                                     \
  DO(lt, a < b)                                                      \
  DO(le, a <= b)                                                     \
  DO(abs, std::abs(a))                                               \
  DO(sign, (a > 0) - (a < 0))                                        \
  DO(sqrt, std::sqrt(a))                                             \
  DO(sigmoid_backward, a * (1 - b) * b)                              \
  DO(sigmoid, 1 / (1 + std::exp(-a)))                                \
  DO(exp, std::exp(a))                                               \
  DO(log, std::log(a))                                               \
  DO(log1p, std::log1p(a))                                           \
  DO(pow, std::pow(a, b))

#define ENUMERATE_CALL(name, ...) call_##name,
enum CallName { CALLS(ENUMERATE_CALL) };
enum Type { FLOAT32, BOOL, UINT8, INT64 };
constexpr long AXES = 5, CHUNK = 256;

struct Operand {
  char* data;  // Null if there is none.
  int64_t type, strides[AXES];  // In bytes, from the innermost axis.
};

// As `calls.Call.encode` has it. Along an axis where `out` has a stride of 0, it is also `b`, and
// the operation accumulates.
struct Call {
  int64_t operation, sizes[AXES];
  Operand out, a, b, c;
};

template <class From, class To, class Convert>
INLINE void move(const char* from, long from_stride, char* to, long to_stride, long count,
                 Convert convert) {
  if (from_stride == sizeof(From) && to_stride == sizeof(To)) {
#pragma omp simd
    for (long i = 0; i < count; i++) ((To*)to)[i] = convert(((const From*)from)[i]);
    return;
  }
  for (long i = 0; i < count; i++)
    *(To*)(to + i * to_stride) = convert(*(const From*)(from + i * from_stride));
}

// `count` values from `at`, side by side: where they are, or in `spare`.
template <class T>
static const T* fetch(const Operand& x, const char* at, long count, T* spare) {
  const long stride = x.strides[0], different = stride ? count : 1;
  auto same = [](auto value) { return (T)value; };
  if (!x.data) return spare;
  if (std::is_same_v<T, float> && x.type == FLOAT32 && stride == sizeof(T)) return (const T*)at;
  (x.type == FLOAT32 ? move<float, T>(at, stride, (char*)spare, sizeof(T), different, same)
   : x.type == INT64 ? move<int64_t, T>(at, stride, (char*)spare, sizeof(T), different, same)
                     : move<uint8_t, T>(at, stride, (char*)spare, sizeof(T), different, same));
  const T first = spare[0];
#pragma omp simd
  for (long i = different; i < count; i++) spare[i] = first;
  return spare;
}

template <class T>
static void put(const Operand& x, char* at, long count, const T* values) {
  const char* from = (const char*)values;
  const long stride = x.strides[0];
  switch (x.type) {
    case FLOAT32: return move<T, float>(from, sizeof(T), at, stride, count, [](T v) { return v; });
    case BOOL: return move<T, uint8_t>(from, sizeof(T), at, stride, count, [](T v) { return v != 0; });
    case UINT8:
      return move<T, uint8_t>(from, sizeof(T), at, stride, count, [](T v) { return (int64_t)v; });
    case INT64: return move<T, int64_t>(from, sizeof(T), at, stride, count, [](T v) { return v; });
  }
}

template <class T>
static void apply(long operation, T* out, const T* as, const T* bs, const T* cs, long count) {
  switch (operation) {
#define a as[i]
#define b bs[i]
#define c cs[i]
#define APPLY_CALL(name, expression)                                           \
  case call_##name:                                                            \
    _Pragma("omp simd") for (long i = 0; i < count; i++) out[i] = expression; \
    break;
    CALLS(APPLY_CALL)
#undef a
#undef b
#undef c
  }
}

// Accumulates `count` values into `total`, by halves.
template <class T>
static void fold(long operation, T* total, const T* values, long count, T* spare) {
  if (operation == call_add_square) {
    apply(call_mul, spare, values, values, values, count);
    values = spare, operation = call_add;
  }
  for (; count; count /= 2, values = spare) {
    if (count % 2) apply(operation, total, values + count - 1, total, total, 1);
    apply(operation, spare, values, values + count / 2, values, count / 2);
  }
}

// Along the innermost axis. `at` has the addresses of out, a, b and c.
template <class T>
static void run_line(const Call& call, char* const* at) {
  alignas(64) T spare[4][CHUNK];
  const Operand* x = &call.out;
  for (long start = 0; start < call.sizes[0]; start += CHUNK) {
    const long count = std::min(CHUNK, call.sizes[0] - start);
    auto read = [&](int i, long count) {
      return fetch(x[i], at[i] + start * x[i].strides[0], count, spare[i]);
    };
    char* to = at[0] + start * call.out.strides[0];
    if (!call.out.strides[0] && call.sizes[0] > 1) {
      T total = *read(2, 1);
      fold(call.operation, &total, read(1, count), count, spare[0]);
      put(call.out, to, 1, &total);
      continue;
    }
    const bool direct = sizeof(T) == 4 && call.out.type == FLOAT32 && call.out.strides[0] == 4;
    T* out = direct ? (T*)to : spare[0];
    apply(call.operation, out, read(1, count), read(2, count), read(3, count), count);
    if (!direct) put(call.out, to, count, spare[0]);
  }
}

static void run_call(const Call& call) {
  const Operand* x = &call.out;
  const long width = call.out.type == FLOAT32 ? 4 : call.out.type == INT64 ? 8 : 1;
  const bool verbatim = call.operation == call_copy && call.out.type == call.a.type &&
                        call.out.strides[0] == width && call.a.strides[0] == width;
  const bool integers = std::any_of(x, x + 4, [](auto& each) { return each.type == INT64; });
  char* at[4] = {x[0].data, x[1].data, x[2].data, x[3].data};
  for (long index[AXES] = {}, axis = 0; axis < AXES;) {
    if (verbatim)
      memmove(at[0], at[1], width * call.sizes[0]);
    else  // A long double holds any int64.
      (integers ? run_line<long double> : run_line<float>)(call, at);
    for (axis = 1; axis < AXES; axis++) {
      const bool wraps = ++index[axis] == call.sizes[axis];
      for (int i = 0; i < 4; i++) at[i] += x[i].strides[axis] * (wraps ? 1 - call.sizes[axis] : 1);
      if (!wraps) break;
      index[axis] = 0;
    }
  }
}

extern "C" {

#define CALL_NAME(name, ...) #name " "
const char* call_names() { return CALLS(CALL_NAME); }

// `list` is a count, and then so many calls.
void run_calls(const int64_t* list, long, long) {
  for (long i = 0; i < list[0]; i++) run_call(((const Call*)(list + 1))[i]);
}

// `list` has one call, which is cut along the longest axis that it does not reduce.
void run_part_of_call(const int64_t* list, long task, long tasks) {
  Call part = *(const Call*)(list + 1);
  long axis = 0, length = 1;
  for (long i = 0; i < AXES; i++)
    if (part.out.strides[i] && part.sizes[i] > length) axis = i, length = part.sizes[i];
  const long start = length * task / tasks;
  part.sizes[axis] = length * (task + 1) / tasks - start;
  for (Operand* x : {&part.out, &part.a, &part.b, &part.c}) x->data += start * x->strides[axis];
  run_call(part);
}
}
