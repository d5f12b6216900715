// Tensors arrive from Python as addresses, so the bindings need no PyTorch headers and outlive a
// PyTorch upgrade.
#pragma once

#include <array>
#include <tuple>

#include "problem.h"

namespace capsroute {

// An integer from Python, which is a size or becomes whichever pointer is asked for.
struct Word {
  Index value;
  operator Index() const { return value; }
  template <class T> operator T*() const { return reinterpret_cast<T*>(value); }
};

template <std::size_t count> using Words = std::array<Index, count>;
using OptionValues = std::tuple<bool, float, float, float, float>;

// Fills a struct of sizes and pointers, member by member.
template <class Struct, std::size_t count> Struct from_words(const Words<count>& words) {
  static_assert(sizeof(Struct) == sizeof(Index) * count);
  return std::apply([](auto... word) { return Struct{Word{word}...}; }, words);
}

inline Options from_values(const OptionValues& values) {
  return std::apply([](auto... value) { return Options{value...}; }, values);
}

}  // namespace capsroute
