// Changed bytes seldom parse, so most mutations change one field of the parsed model instead.
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <set>
#include <string>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t capacity);
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t capacity,
                                               unsigned seed);
// NOLINTEND(readability-identifier-naming)

namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

struct Field {
  Message* message;
  const FieldDescriptor* descriptor;
};

void list_fields(Message& message, std::vector<Field>& fields) {
  const auto* reflection = message.GetReflection();
  std::vector<const FieldDescriptor*> present;
  reflection->ListFields(message, &present);
  for (const FieldDescriptor* field : present) {
    fields.push_back({&message, field});
    if (field->cpp_type() != FieldDescriptor::CPPTYPE_MESSAGE) continue;
    if (!field->is_repeated()) list_fields(*reflection->MutableMessage(&message, field), fields);
    for (int index = 0; field->is_repeated() && index < reflection->FieldSize(message, field); ++index)
      list_fields(*reflection->MutableRepeatedMessage(&message, field, index), fields);
  }
}

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  std::size_t below(std::size_t count) { return random_() % count; }

  void mutate(onnx::ModelProto& model) {
    for (const auto& node : model.graph().node()) {
      if (operators_seen().size() < 400) operators_seen().insert(node.op_type());
      names_.insert(names_.end(), node.input().begin(), node.input().end());
      names_.insert(names_.end(), node.output().begin(), node.output().end());
    }
    std::vector<Field> fields;
    list_fields(model, fields);
    if (!fields.empty()) change(fields[below(fields.size())]);
  }

 private:
  static std::set<std::string>& operators_seen() {
    static std::set<std::string> seen{"Add"};
    return seen;
  }

  std::int64_t number() {
    constexpr std::array<std::int64_t, 6> kEdges{1000, 1 << 20, INT32_MAX, std::int64_t{1} << 40, INT64_MAX, INT64_MIN};
    if (below(4) == 0) return kEdges[below(kEdges.size())];
    return static_cast<std::int64_t>(below(below(2) == 0 ? 8 : 30)) - 3;
  }

  std::string word(const FieldDescriptor& field) {
    if (field.name() != "op_type") return names_[below(names_.size())];
    return *std::next(operators_seen().begin(), static_cast<std::ptrdiff_t>(below(operators_seen().size())));
  }

  void change(const Field& chosen) {
    const auto [message, field] = chosen;
    const auto* reflection = message->GetReflection();
    if (field->is_repeated()) {
      const int last = reflection->FieldSize(*message, field) - 1;
      // Removing one element, adding one, or both, at a random place.
      const int index = static_cast<int>(below(last + 1));
      const bool removes = below(4) != 0;
      if (!removes || below(3) != 0) append(chosen, index);
      reflection->SwapElements(message, field, index, reflection->FieldSize(*message, field) - 1);
      if (removes) reflection->RemoveLast(message, field);
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64) {
      reflection->SetInt64(message, field, number());
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT32) {
      reflection->SetInt32(message, field, static_cast<std::int32_t>(below(28)));  // an element type
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
      reflection->SetString(message, field, word(*field));
    } else {
      reflection->ClearField(message, field);
    }
  }

  void append(const Field& chosen, int like) {
    const auto [message, field] = chosen;
    const auto* reflection = message->GetReflection();
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64) reflection->AddInt64(message, field, number());
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) reflection->AddString(message, field, word(*field));
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_FLOAT)
      reflection->AddFloat(message, field, static_cast<float>(number()) / 2);
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
      Message* added = reflection->AddMessage(message, field);
      added->CopyFrom(reflection->GetRepeatedMessage(*message, field, like));
    }
  }

  std::minstd_rand random_;
  std::vector<std::string> names_{""};
};

}  // namespace

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t capacity, unsigned seed) {
  Mutator mutator(seed);
  onnx::ModelProto model;
  if (mutator.below(5) == 0 || !model.ParseFromArray(data, static_cast<int>(size)))
    return LLVMFuzzerMutate(data, size, capacity);
  mutator.mutate(model);
  const std::string changed = model.SerializeAsString();
  if (changed.size() > capacity) return size;
  std::ranges::copy(changed, data);
  return changed.size();
}
