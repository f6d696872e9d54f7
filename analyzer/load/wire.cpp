#include "analyzer/load/wire.h"

#include <fmt/format.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <array>

#include <optional>

#include "analyzer/ir/error.h"
#include "analyzer/ir/limits.h"
#include "analyzer/ir/shape.h"
#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

namespace io = google::protobuf::io;

enum class Message : std::uint8_t { Model, Graph, Function, Node, Attribute, SparseTensor, Tensor, Training };
enum class WireType : std::uint8_t { Varint = 0, Fixed64 = 1, Delimited = 2, Fixed32 = 5 };

struct Edge {
  Message parent;
  std::uint64_t field;  // as in onnx.proto
  Message child;
};

// Every route from a model to a tensor.
constexpr std::array<Edge, 19> kEdges{{
    {Message::Model, 7, Message::Graph},
    {Message::Model, 20, Message::Training},
    {Message::Model, 25, Message::Function},
    {Message::Training, 1, Message::Graph},
    {Message::Training, 2, Message::Graph},
    {Message::Graph, 1, Message::Node},
    {Message::Graph, 5, Message::Tensor},
    {Message::Graph, 15, Message::SparseTensor},
    {Message::Function, 7, Message::Node},
    {Message::Function, 11, Message::Attribute},
    {Message::Node, 5, Message::Attribute},
    {Message::Attribute, 5, Message::Tensor},
    {Message::Attribute, 6, Message::Graph},
    {Message::Attribute, 10, Message::Tensor},
    {Message::Attribute, 11, Message::Graph},
    {Message::Attribute, 22, Message::SparseTensor},
    {Message::Attribute, 23, Message::SparseTensor},
    {Message::SparseTensor, 1, Message::Tensor},
    {Message::SparseTensor, 2, Message::Tensor},
}};

// A message this small cannot hold a weight worth skipping, so it is copied whole.
constexpr Bytes kSmallMessage = 1024;
// Integers may be shapes or indices, so more of them are kept.
constexpr Bytes kSmallIntegers = limits::kFoldedElements * 10;

bool is_payload(std::uint64_t field) { return (field >= 4 && field <= 7) || (field >= 9 && field <= 11); }

void append_varint(std::string& out, std::uint64_t value) {
  std::array<std::uint8_t, 10> bytes{};
  out.append(bytes.data(), io::CodedOutputStream::WriteVarint64ToArray(value, bytes.data()));
}

class SourceStream : public io::CopyingInputStream {
 public:
  explicit SourceStream(ByteSource& source) : source_(&source) {}

  int Read(void* buffer, int size) override {
    const Bytes count = source_->read(offset_, {static_cast<char*>(buffer), static_cast<std::size_t>(size)});
    offset_ += count;
    return static_cast<int>(count);
  }
  int Skip(int count) override {
    offset_ += count;
    return count;
  }

 private:
  ByteSource* source_;
  Bytes offset_ = 0;
};

class Slimmer {
 public:
  explicit Slimmer(ByteSource& source)
      : stream_(source), file_(&stream_, 16 * kKiB), coded_(std::make_unique<io::CodedInputStream>(&file_)) {}

  // Copies the message that ends at byte `end` of the file.
  std::string copy(Message message, Bytes end, int depth) {
    if (depth > 3 * (limits::kNesting + 2)) {
      throw Error(fmt::format("graphs are nested more than {} deep", limits::kNesting), "flatten the control flow");
    }
    std::string out;
    Bytes payload_allowance = kSmallMessage;
    while (position() < end) {
      const std::uint64_t tag = varint();
      const std::uint64_t field = tag >> 3U;
      const auto type = static_cast<WireType>(tag & 7U);
      const std::uint64_t number = type == WireType::Varint || type == WireType::Delimited ? varint() : 0;
      const Bytes length = length_of(type, number, end);
      if (field == 0) damaged();
      if (message == Message::Tensor && field == 2 && (number == 6 || number == 7)) payload_allowance = kSmallIntegers;
      const bool payload = message == Message::Tensor && is_payload(field);
      if (payload) payload_allowance -= length + 1;
      if (payload && payload_allowance < 0) {
        skip(length);
        continue;
      }
      append_varint(out, tag);
      const std::optional<Message> child = child_of(message, field);
      if (child && type == WireType::Delimited && length > kSmallMessage) {
        const std::string inner = copy(*child, position() + length, depth + 1);
        append_varint(out, inner.size());
        out += inner;
      } else {
        if (type == WireType::Varint || type == WireType::Delimited) append_varint(out, number);
        read_into(out, length);
      }
    }
    return out;
  }

 private:
  [[noreturn]] void damaged() const {
    throw Error(fmt::format("the file is truncated, damaged or not an ONNX model (at byte {})", position()),
                "download or export it again");
  }

  static std::optional<Message> child_of(Message parent, std::uint64_t field) {
    for (const Edge& edge : kEdges) {
      if (edge.parent == parent && edge.field == field) return edge.child;
    }
    return std::nullopt;
  }

  [[nodiscard]] Bytes length_of(WireType type, std::uint64_t number, Bytes end) const {
    std::uint64_t length = 0;
    if (type == WireType::Delimited) {
      length = number;
    } else if (type == WireType::Fixed32 || type == WireType::Fixed64) {
      length = type == WireType::Fixed32 ? 4 : 8;
    } else if (type != WireType::Varint) {
      damaged();
    }
    if (std::cmp_greater(length, end - position())) damaged();
    return static_cast<Bytes>(length);
  }

  [[nodiscard]] Bytes position() const { return base_ + coded_->CurrentPosition(); }

  std::uint64_t varint() {
    std::uint64_t value = 0;
    if (!coded_->ReadVarint64(&value)) damaged();
    return value;
  }

  void read_into(std::string& out, Bytes length) {
    kept_ += length + 1;
    if (kept_ > limits::kStructureBytes) {
      throw Error(fmt::format("the file holds over {} besides its weights", format_bytes(limits::kStructureBytes)),
                  "store large constants as initializers");
    }
    out.resize(out.size() + static_cast<std::size_t>(length));
    if (!coded_->ReadRaw(out.data() + out.size() - length, static_cast<int>(length))) damaged();
  }

  // CodedInputStream counts in int, so a new one starts after each skip and files may pass 2 GiB.
  void skip(Bytes length) {
    base_ = position() + length;
    coded_.reset();
    bool skipped = true;
    for (; length > 0; length -= kGiB) skipped = skipped && file_.Skip(static_cast<int>(std::min(length, kGiB)));
    coded_ = std::make_unique<io::CodedInputStream>(&file_);
    if (!skipped) damaged();
  }

  SourceStream stream_;
  io::CopyingInputStreamAdaptor file_;
  std::unique_ptr<io::CodedInputStream> coded_;
  Bytes base_ = 0;
  Bytes kept_ = 0;
};

// Names the files that people most often pass in place of a model.
void reject_other_formats(ByteSource& source) {
  std::string head(64, '\0');
  source.read(0, head);
  if (head.starts_with("version https://git-lfs")) {
    throw Error("the file is a Git LFS pointer, not the model itself", "run `git lfs pull`");
  }
  if (head.starts_with("PK\x03\x04") || (head[0] == '\x80' && head[1] >= 2 && head[1] <= 5)) {
    throw Error("the file is a zip or pickle archive, such as a PyTorch checkpoint, not an ONNX model",
                "give the script that trains it to `onnx-mem run`, or export the model with torch.onnx.export");
  }
  if (head.starts_with("\x89HDF") || head.starts_with("GGUF") || head.substr(8).starts_with("{\"") ||
      head.substr(4).starts_with("TFL3") || head.substr(4).starts_with("ORTM")) {
    throw Error("the file is a Keras, GGUF, safetensors, TFLite or ORT-format file, not an ONNX model",
                "export the model to ONNX");
  }
  if (contains_any(lowercase(head), {"<!doctype html", "<html"})) {
    throw Error("the file is a web page, not an ONNX model", "download the raw file, not the page that shows it");
  }
}

}  // namespace

std::string read_without_weights(ByteSource& source) {
  if (source.size() == 0) throw Error("the file is empty", "download or export it again");
  reject_other_formats(source);
  return Slimmer(source).copy(Message::Model, source.size(), 0);
}

}  // namespace onnx_mem
