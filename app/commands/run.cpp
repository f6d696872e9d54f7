#include <fmt/format.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/commands/commands.h"
#include "app/commands/output.h"
#include "app/commands/recorder.h"
#include "app/engine/engine.h"

namespace onnx_mem {
namespace {

namespace fs = std::filesystem;

// Each try is one more run of the program.
constexpr int kConfirmations = 3;
// Judged: after a batch that did not hold, the next try leaves this share of the room that was found.
constexpr double kCaution = 0.95;

std::string name_of_program(const Strings& program) {
  if (program.empty() || program == Strings{"-m"})
    throw Error("no script is given", "use `onnx-mem run train.py`, or see `onnx-mem run --help`");
  if (program.front() == "-m") return program[1];
  std::error_code ignored;
  if (one_of(program.front(), {"python", "python3", "torchrun", "accelerate"}) && !fs::exists(program.front(), ignored))
    throw Error(fmt::format("`{}` is not a script", program.front()), "leave it out, as in `onnx-mem run train.py`");
  if (!fs::is_regular_file(program.front(), ignored))
    throw Error(fmt::format("there is no script `{}`", program.front()),
                "check its path; options of onnx-mem go before it");
  return program.front();
}

ScriptSizes sizes_of(const SizeRequest& size, const Strings& program) {
  ScriptSizes sizes;
  if (size.batch) sizes[ScriptAxis::Batch] = *size.batch;
  if (size.tokens) sizes[ScriptAxis::Tokens] = *size.tokens;
  if (size.resolution) {
    if (size.resolution->sides() != Shape(2, size.resolution->height))
      throw Error(fmt::format("{} is one number for a script", setting::kResolution),
                  "give other sides as the script's own arguments");
    sizes[ScriptAxis::Resolution] = size.resolution->height;
  }
  for (const auto& [axis, word] : kWords<ScriptAxis>) {
    const std::string placeholder = fmt::format("{{{}}}", word);
    const bool is_used =
        std::ranges::any_of(program, [&](const std::string& argument) { return contains(argument, placeholder); });
    if (is_used && !sizes.contains(axis))
      throw Error(fmt::format("{} has no value", placeholder), fmt::format("add --{} N before the script", word));
    if (!is_used && sizes.contains(axis) && axis != ScriptAxis::Batch)
      throw Error(fmt::format("--{} does not reach the script", word),
                  fmt::format("write {} where the script takes it", placeholder));
  }
  return sizes;
}

void check_outputs(const Settings& settings, const std::string& script) {
  protect_inputs(settings, {script});
  if (settings.save.empty()) return;
  if (!lowercase(settings.save).ends_with(".onnx"))
    throw Error(fmt::format("{} writes an ONNX file", setting::kSave), "give a name that ends in .onnx");
  std::error_code ignored;
  if (!fs::is_directory(fs::absolute(settings.save).parent_path(), ignored))
    throw Error(fmt::format("the folder of {} does not exist", settings.save), "make it first");
  if (!fs::exists(settings.save, ignored)) return;
  bool is_recording = false;
  try {
    is_recording = open_models({settings.save}, Settings()).script() != nullptr;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): whatever it is, it is no recording
  }
  if (!is_recording)
    throw Error(fmt::format("{} {} would overwrite a file that is no recording", setting::kSave, settings.save),
                "name another file");
}

Session session_of(const std::string& name, std::string bytes) {
  Sources sources;
  sources.push_back(std::make_unique<MemorySource>(name, std::move(bytes)));
  return {sources, {}};
}

// A program may run other code at a large batch, so the batch that is advised is run too.
void confirm_safe_batch(const Script& script, Recording recording, const Request& request, Result& result) {
  DeviceResult& fit = result.devices.front();
  recording.confirms = true;
  std::int64_t batch = fit.safe_batch.value_or(0);
  const auto was_run = [&](const Sample& sample) {
    return sample.sizes.contains(ScriptAxis::Batch) && sample.sizes.at(ScriptAxis::Batch) == batch;
  };
  for (int tries = 0; batch > 0 && std::ranges::none_of(script.samples, was_run); ++tries) {
    if (tries == kConfirmations) {
      batch = fit.verdict == Verdict::Fits ? std::min(result.batch.value_or(0), batch) : 0;
      break;
    }
    recording.sizes[ScriptAxis::Batch] = batch;
    show_progress(fmt::format("running it once more, at batch {}", batch));
    const std::optional<std::string> bytes = record(recording);
    show_progress("");
    if (!bytes) {
      result.facts.record(
          Basis::Guess,
          fmt::format("the script did not run at batch {}, so that batch is worked out and not confirmed", batch));
      break;
    }
    Session session = session_of(result.model, *bytes);
    if (session.script()->samples.front().sizes.at(ScriptAxis::Batch) < batch) {
      result.facts.record(
          Basis::Guess,
          fmt::format("the data do not fill a batch of {}, so it is worked out and not confirmed", batch));
      break;
    }
    Request asked = session.adapted(request);
    asked.measurement = result.scenario.request.measurement;
    if (asked.measurement) asked.measurement->batch.reset();
    const Requirement need = analyze(session, first_scenario(asked), Detail::Verdicts).devices.front().need;
    if (need.verdict(fit.device.capacity) == Verdict::Fits) {
      result.facts.record(Basis::Evidence,
                          fmt::format("a run at batch {} confirms that it fits {}", batch, fit.device.id));
      break;
    }
    batch = std::min(scaled(batch, kCaution * ratio(fit.device.capacity - need.context, need.high - need.context)),
                     batch - 1);
  }
  if (fit.safe_batch) fit.safe_batch = std::max<std::int64_t>(batch, 0);
}

void add_largest_sizes(Session& session, const Request& request, Result& result) {
  if (!result.script || (!result.resolution && !result.tokens)) return;
  Request first = request;
  first.devices.resize(1);
  Latitude latitude;
  for (const Word<Lever>& lever : kWords<Lever>) latitude.held.insert(lever.value);
  const Advice advice = advise(session, first, latitude);
  if (advice.max_resolution) result.script->max_resolution = advice.max_resolution->height;
  result.script->max_tokens = advice.max_tokens;
}

Exit run_and_report(const Invocation& invocation) {
  Settings settings = single_size_settings(invocation.options);
  const std::string name = name_of_program(invocation.program);
  check_outputs(settings, name);
  const bool is_device_open = settings.device_names.empty();
  if (is_device_open) settings.device_names = {"t4"};
  Request request = request_of(settings);
  if (is_device_open)
    request.facts.record(Basis::Guess, fmt::format("the card is a T4; {} names yours", setting::kDevice));
  const Recording recording{invocation.program, request.devices.front(), sizes_of(settings.size, invocation.program)};
  if (std::ranges::any_of(request.devices, [](const Device& device) { return device.tpu || device.cpu; }))
    throw Error("`run` answers for PyTorch on a GPU", "give a GPU; for a TPU or a host, analyze an exported model");
  const std::optional<std::string> bytes = record(recording);
  if (!bytes) return Exit::Failed;
  Session session = session_of(name, *bytes);
  if (!settings.save.empty()) write_atomically(settings.save, *bytes);
  request.size = {};
  const Request adapted = session.adapted(request);
  Findings findings = survey(session, adapted, std::max(detail_for(settings), Detail::Batches));
  confirm_safe_batch(*session.script(), recording, request, findings.results.front());
  add_largest_sizes(session, adapted, findings.results.front());
  deliver(settings, render(session, findings, settings));
  return Exit::Done;
}

}  // namespace

Exit run_script(const Invocation& invocation) {
  try {
    return run_and_report(invocation);
  } catch (const Interrupted&) {
    return Exit::Interrupted;
  }
}

}  // namespace onnx_mem
