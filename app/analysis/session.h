#pragma once

#include <list>
#include <map>

#include "analyzer/shapes/shaper.h"
#include "app/options/settings.h"

namespace onnx_mem {

// One model, or the members of an ensemble, loaded once. Graphs are made on demand and kept for the batch sizes last
// used.
class Session {
 public:
  Session(const Strings& paths, SizeRequest size);
  Session(std::string name, Graph model, SizeRequest size);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const SizeRequest& size() const { return size_; }
  [[nodiscard]] const BoundInputs& inputs() const { return inputs_; }
  [[nodiscard]] std::int64_t batch() const { return inputs_.batch().value_or(1); }
  void resize(SizeRequest size);

  // The type of most of the weights: fp32, fp16, bf16, or else "native".
  [[nodiscard]] const std::string& native_precision() const { return native_precision_; }

  const Graph& shaped(std::int64_t batch);
  const Graph& recovered(std::int64_t batch, const RecoverOptions& options);

 private:
  struct Member {
    Graph model;
    Shaper shaper{model};
  };
  struct Sized {
    std::vector<Graph> members;
    std::optional<Graph> merged;
    std::map<std::tuple<AttentionKind, BatchNormChoice, ActivationChoice, Strings>, Graph> recovered;
  };
  [[nodiscard]] std::string commonest_precision() const;
  Sized& sized(std::int64_t batch);

  std::string name_;
  std::list<Member> members_;
  SizeRequest size_;
  BoundInputs inputs_;
  std::string native_precision_;
  std::list<std::pair<std::int64_t, Sized>> cache_;
};

}  // namespace onnx_mem
