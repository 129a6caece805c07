// An ISA's vector types against scalar arithmetic.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "kernels/math.h"

using namespace hexinfer;

#define EXPECT(condition) \
  if (!(condition)) std::printf("%s, line %d: %s\n", __func__, __LINE__, #condition), std::exit(1)

namespace {

struct Lanes {
  float values[kLanes];

  Lanes(const FP32Vec16& vector) { vector.store(values); }
  float operator[](Index i) const { return values[i]; }
};

bool same(float a, float b) {
  return std::isnan(a) ? std::isnan(b) : bits_as<std::uint32_t>(a) == bits_as<std::uint32_t>(b);
}

// Room for `count` values, after which any access faults.
template <typename T>
T* before_a_guard_page(Index count) {
  constexpr std::size_t page = 4096;
  void* pages = mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* guard = static_cast<char*>(pages) + page;
  EXPECT(mprotect(guard, page, PROT_NONE) == 0);
  return reinterpret_cast<T*>(guard) - count;
}

void int8_rounds_ties_to_even_and_saturates() {
  const float values[kLanes] = {0.5,    1.5,     2.5,   -2.5,   200,   -200,   127,  -128,
                                127.5f, -128.5f, 32768, -32769, 65541, -65541, 1e9f, -1e9f};
  const int expected[kLanes] = {0,   2,    2,   -2,   127, -128, 127, -128,
                                127, -128, 127, -128, 127, -128, 127, -128};
  std::int8_t plain[kLanes];
  std::uint8_t biased[kLanes];
  INT8Vec16(load(values)).store(plain);
  INT8Vec16(load(values)).store(biased);
  for (Index i = 0; i < kLanes; ++i) EXPECT(plain[i] == expected[i] && biased[i] == plain[i] + 128);
}

template <typename T>
void the_first_lanes_are_stored_and_no_more(Index count) {
  T* out = before_a_guard_page<T>(count);
  if constexpr (sizeof(T) == 1) {
    store(INT8Vec16(lane_numbers()), out, count);
  } else {
    store(lane_numbers(), out, count);
  }
  for (Index i = 0; i < count; ++i) EXPECT(out[i] == T(i + (T(-1) > 0 ? 128 : 0)));
}

template <typename T>
void the_first_lanes_are_loaded_and_the_rest_are_zero(Index count) {
  T* values = before_a_guard_page<T>(count);
  for (Index i = 0; i < count; ++i) {
    if constexpr (std::is_integral_v<T>) {
      values[i] = T(i - 8);
    } else {
      encode(float(i - 8), values[i]);
    }
  }
  const Lanes loaded = load(static_cast<const T*>(values), count);
  for (Index i = 0; i < kLanes; ++i) EXPECT(same(loaded[i], i < count ? float(i - 8) : 0));
}

void min_and_max_of_the_first_lanes_leave_the_rest_usable(Index count) {
  const FP32Vec16 low = min(lane_numbers(), all(-1), count);
  const FP32Vec16 high = max(lane_numbers(), all(99), count);
  for (Index i = 0; i < kLanes; ++i) {
    EXPECT(Lanes(low)[i] == (i < count ? -1 : i));
    EXPECT(Lanes(high)[i] == (i < count ? 99 : i));
  }
  EXPECT(max_of(low) == (count < kLanes ? 15 : -1));
}

void min_and_max_give_the_second_of_two_zeros_or_beside_a_nan() {
  const float pairs[][2] = {{0.0f, -0.0f}, {-0.0f, 0.0f}, {NAN, 1}, {1, NAN}};
  for (const auto& [a, b] : pairs)
    EXPECT(same(min(all(a), all(b)).first(), b) && same(max(all(a), all(b)).first(), b));
}

float half_value(int bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                     : exponent == 0 ? std::ldexp(float(fraction), -24)
                                     : std::ldexp(float(1024 + fraction), exponent - 25);
  return bits >> 15 ? -size : size;
}

void every_16_bit_float_widens_exactly() {
  for (int first = 0; first < 1 << 16; first += kLanes) {
    Half halves[kLanes];
    BFloat bfloats[kLanes];
    for (int i = 0; i < kLanes; ++i) halves[i] = Half(first + i), bfloats[i] = BFloat(first + i);
    const Lanes from_half = FP32Vec16::load(halves), from_bfloat = FP32Vec16::load(bfloats);
    for (int i = 0; i < kLanes; ++i) {
      EXPECT(same(from_half[i], half_value(first + i)));
      EXPECT(same(from_bfloat[i], bits_as<float>(std::uint32_t(first + i) << 16)));
    }
  }
}

// Apart from E4M3's NaN, which no ISA's load keeps.
void every_8_bit_float_widens_exactly() {
  for (int bits = 0; bits < 256; ++bits) {
    const E5M2 wide = E5M2(bits);
    const E4M3 fine = E4M3(bits);
    EXPECT(same(load(&wide, 1).first(), half_value(bits << 8)));
    const int exponent = bits >> 3 & 15, digits = (exponent ? 8 : 0) + (bits & 7);
    const float size = std::ldexp(float(digits), std::max(exponent, 1) - 10);
    EXPECT(bits % 128 == 127 || same(load(&fine, 1).first(), bits >> 7 ? -size : size));
  }
}

template <int... Distances>
void lanes_swap_with_their_partners() {
  for (int i = 0; i < kLanes; ++i)
    EXPECT(((Lanes(lane_numbers().swapped<Distances>())[i] == (i ^ Distances)) && ...));
}

void each_lane_looks_up_its_own_code() {
  float table[kLanes];
  for (int i = 0; i < kLanes; ++i) table[i] = float(100 - 7 * i);
  std::uint64_t bits = 1;
  for (int turn = 0; turn < 100; ++turn) {
    bits = bits * 6364136223846793005 + 1442695040888963407;
    const auto pairs = std::uint32_t(bits >> 32);
    const auto tops = std::uint16_t(bits >> 16);
    const Lanes of_four = look_up(table, bits), of_three = look_up(table, pairs, tops);
    for (int i = 0; i < kLanes; ++i) {
      EXPECT(of_four[i] == table[(bits >> 4 * i) % 16]);
      EXPECT(of_three[i] == table[(pairs >> 2 * i) % 4 + (tops >> i) % 2 * 4]);
    }
  }
}

}  // namespace

int main() {
  each_lane_looks_up_its_own_code();
  int8_rounds_ties_to_even_and_saturates();
  min_and_max_give_the_second_of_two_zeros_or_beside_a_nan();
  every_16_bit_float_widens_exactly();
  every_8_bit_float_widens_exactly();
  lanes_swap_with_their_partners<1, 2, 4, 8>();
  for (Index count = 1; count <= kLanes; ++count) {
    min_and_max_of_the_first_lanes_leave_the_rest_usable(count);
    [&]<typename... T>(T...) { (the_first_lanes_are_stored_and_no_more<T>(count), ...); }(
        float{}, std::int8_t{}, std::uint8_t{});
    [&]<typename... T>(T...) { (the_first_lanes_are_loaded_and_the_rest_are_zero<T>(count), ...); }(
        float{}, std::int8_t{}, Half{}, BFloat{}, E4M3{}, E5M2{});
  }
}
