#pragma once

#include <future>

#include "app/engine/remedies.h"

namespace onnx_mem {

// The library whose code a change is shown in.
enum class Library : std::uint8_t { None, Keras, Transformers };

// Tries changes to a job, and keeps those that help.
class Trials {
 public:
  // `result` is the job as it was asked, on one device. Once `enough` changes fit, no more are tried.
  Trials(Session& session, Result result, const Latitude& latitude, std::int64_t enough = INT64_MAX);

  [[nodiscard]] const Result& asked() const { return advice_.result; }
  [[nodiscard]] Library library() const { return library_; }
  [[nodiscard]] bool runs_in_onnxruntime() const { return fit().runtime == "onnxruntime"; }  // which sets the verdict
  const Graph& recovered();

  // A change with what has to go with it: a type that the card has, and all that its code settles.
  [[nodiscard]] Adjustments completed(Adjustments adjustments) const;
  // Nothing, where the model refuses the size.
  std::optional<Result> with(const Adjustments& adjustments, Detail detail = Detail::Needs);
  bool fits_with(const Adjustments& adjustments);
  // Begins a slow trial on another thread. It must keep the size, and be sure to be offered later.
  void start(const Adjustments& adjustments);

  // The largest sizes that fit for certain. The batch is below the one that was asked, or 0.
  std::int64_t safe_batch(const Adjustments& adjustments);
  std::optional<std::int64_t> most_tokens(const Adjustments& adjustments);
  std::optional<Resolution> largest_resolution();  // at the requested aspect ratio

  // Keeps a change if it improves the verdict, and says whether it fits for certain.
  bool offer(const Adjustments& adjustments, const std::string& description, std::string cost);
  void record(Remedy remedy) { advice_.remedies.push_back(std::move(remedy)); }
  Advice finish();

 private:
  [[nodiscard]] const DeviceResult& fit() const { return asked().devices.front(); }
  [[nodiscard]] const Device& device() const { return fit().device; }
  [[nodiscard]] const Request& request() const { return asked().scenario.request; }
  [[nodiscard]] const Recipe& recipe() const { return asked().scenario.recipe; }
  Session& session_at(const SizeRequest& size);
  [[nodiscard]] Request changed_by(const Adjustments& adjustments) const;
  std::optional<Result> with_only(const Adjustments& adjustments, Detail detail = Detail::Needs);
  [[nodiscard]] Strings code_for(const Adjustments& adjustments, const Result& result) const;

  Session* session_;
  std::optional<Session> resized_;  // for other sizes, so that the requested one keeps its graphs
  bool may_change_types_;
  std::int64_t enough_;
  Library library_ = Library::None;
  Advice advice_;
  struct Started {
    Adjustments adjustments;
    std::shared_future<std::optional<Result>> result;
  };
  std::vector<Started> started_;
  std::shared_future<std::optional<Result>> last_started_;
};

}  // namespace onnx_mem
