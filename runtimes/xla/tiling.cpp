#include "runtimes/xla/tiling.h"

#include <algorithm>

namespace onnx_mem {

namespace {

constexpr std::ptrdiff_t kListedTensors = 3;

}  // namespace

Bytes padded_size(std::span<const std::int64_t> shape, Bytes element_bytes, const Tiling& tiling) {
  Bytes bytes = element_bytes;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    std::int64_t extent = shape[axis];
    if (axis == tiling.minor) {
      extent = round_up(extent, kTileWidth);
    } else if (axis == tiling.second) {
      extent = round_up(extent, tiling.height);
    }
    bytes = checked_mul(bytes, extent);
  }
  return bytes;
}

std::int64_t tile_height(std::int64_t extent, Bytes element_bytes) {
  // Narrow types pack several rows into a 32-bit word, so their tiles cannot be as low.
  const std::int64_t lowest = std::max<std::int64_t>(8 / element_bytes, 2);
  if (extent <= 4) return std::max<std::int64_t>(extent <= 2 ? 2 : 4, lowest);
  return element_bytes == 1 ? 32 : kTileHeight;
}

Bytes tiled_size(DType dtype, std::span<const std::int64_t> shape, Layout layout) {
  const Bytes element_bytes = bits_of(dtype) / 8;
  if (shape.size() < 2 || element_bytes == 0) return round_up(size_of(dtype, shape), 4 * kTileWidth);
  const auto over = [&](std::size_t first, std::size_t second) {
    return std::min(padded_size(shape, element_bytes, {second, first, tile_height(shape[first], element_bytes)}),
                    padded_size(shape, element_bytes, {first, second, tile_height(shape[second], element_bytes)}));
  };
  const std::size_t last = shape.size() - 1;
  if (layout == Layout::BatchAndChannels) return over(0, 1);
  if (layout == Layout::BatchAndLast) return over(0, last);
  Bytes least = over(last - 1, last);
  for (std::size_t first = 0; first < last && layout == Layout::Leanest; ++first) {
    for (std::size_t second = first + 1; second <= last; ++second) least = std::min(least, over(first, second));
  }
  return least;
}

Padding padding_at(const Graph& graph, const Buffers& buffers, int step) {
  Padding padding{0, kTileHeight, kTileWidth};
  for (const Buffer& buffer : buffers) {
    const Tensor& tensor = graph[buffer.owner];
    const Bytes wasted = buffer.bytes - tensor.bytes();
    if (!buffer.alive_at(step) || wasted <= 0) continue;
    padding.wasted += wasted;
    if (tensor.rank() < 2) continue;
    const std::int64_t width = tensor.layout == Layout::BatchAndChannels ? tensor.shape[1] : tensor.shape.back();
    const auto place = std::ranges::upper_bound(padding.worst, wasted, std::greater(), &Padding::Padded::wasted);
    if (place - padding.worst.begin() == kListedTensors) continue;
    padding.worst.insert(place, {tensor.name, tensor.shape, wasted, round_up(width, kTileWidth)});
    if (std::ssize(padding.worst) > kListedTensors) padding.worst.pop_back();
  }
  return padding;
}

}  // namespace onnx_mem
