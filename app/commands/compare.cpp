#include <fmt/format.h>

#include "analyzer/ir/error.h"
#include "app/commands/commands.h"
#include "app/commands/models.h"
#include "app/commands/output.h"
#include "app/options/unused.h"
#include "app/report/report.h"

namespace onnx_mem {
namespace {

// Each of `sizes` with each of the values for one of its fields, if there are any.
template <typename Values, typename Field>
void sweep(std::vector<SizeRequest>& sizes, const Values& values, Field field) {
  if (values.empty()) return;
  for (const SizeRequest& size : std::exchange(sizes, {})) {
    for (const auto& value : values) sizes.emplace_back(size).*field = value;
  }
}

std::vector<SizeRequest> sizes_of(const Settings& settings) {
  std::vector<SizeRequest> sizes{settings.size};
  sweep(sizes, settings.resolutions, &SizeRequest::resolution);
  sweep(sizes, settings.lengths, &SizeRequest::tokens);
  sweep(sizes, settings.batches, &SizeRequest::batch);
  return sizes;
}

}  // namespace

Exit run_compare(const Invocation& invocation) {
  const Settings settings = settings_from(invocation.options);
  require_format(settings, {Format::Text, Format::Json, Format::Markdown, Format::Csv, Format::Html});
  const Request request = request_of(settings);  // a mistyped device is one error, not one for each model
  // A sweep of the main command keeps its models together, as an ensemble.
  std::vector<Strings> subjects{invocation.models};
  if (invocation.command == Command::Compare) {
    subjects.clear();
    for (const std::string& model : invocation.models) subjects.push_back({model});
  }
  if (settings.measurement && (subjects.size() > 1 || settings.resolutions.size() > 1 || settings.lengths.size() > 1 ||
                               (is_sweep(settings) && !settings.measurement->batch))) {
    throw Error("--calibrate is a measurement of one model at one size",
                "give one model and one resolution, and the batch as in --calibrate 11GiB@64");
  }
  const std::vector<SizeRequest> sizes = sizes_of(settings);
  // A page draws only the first result of a sweep.
  const Detail first_detail = detail_for(settings);
  const Detail detail = first_detail == Detail::Everything && is_sweep(settings) ? Detail::Batches : first_detail;
  Findings findings;
  std::size_t done = 0;
  for (const Strings& models : subjects) {
    std::optional<Session> session;
    for (const SizeRequest& size : sizes) {
      show_progress(fmt::format("{} of {}: {}", ++done, subjects.size() * sizes.size(), models.front()));
      try {
        // A pretrained model may need another export at each size.
        if (session && !session->pretrained()) {
          session->resize(size);
        } else {
          session = open_models(models, size, settings.trusts_remote_code);
        }
        Request sized = session->adapted(request);
        sized.size = size;
        add_comparison(*session, sized, first_detail, detail, findings);
      } catch (const Error& error) {
        const std::string message = error.what();
        findings.failures.push_back(
            {models.front(), message.substr(message.starts_with(models.front() + ": ") ? models.front().size() + 2 : 0),
             error.help()});
        if (!session) break;
      }
    }
  }
  show_progress("");
  note_unused_options(invocation.options, findings.results);
  for (const Failure& failure : findings.failures) print_error(failure.model + ": " + failure.message, failure.help);
  if (settings.format == Format::Json || settings.format == Format::Html) {
    deliver(settings, settings.format == Format::Json ? findings_json(findings) : findings_html(findings));
  } else {
    deliver(settings, comparison_table(findings, settings.format));
  }
  return findings.failures.empty() ? Exit::Done : Exit::Failed;
}

}  // namespace onnx_mem
