#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <array>
#include <filesystem>
#include <utility>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"
#include "app/commands/commands.h"
#include "app/commands/completion.h"
#include "app/commands/output.h"
#include "app/report/table.h"

namespace onnx_mem {
namespace {

struct Subcommand {
  std::string_view name;
  Command command;
  Exit (*run)(const Invocation&);
  std::string_view summary;
  std::string_view examples;
};

Exit run_completion(const Invocation& invocation);

// clang-format off
constexpr std::array<Subcommand, 9> kCommands{{
    {"", Command::Report, run_report, "Tells whether a model fits a GPU or TPU, for inference and training, without running it.",
     "  onnx-mem model.onnx --input 1x3x1024x1024\n"
     "  onnx-mem model.onnx --batch 16 --mode train --precision amp --device t4\n"
     "  onnx-mem openai-community/gpt2 --tokens 1k --mode train --lora 16 --device t4\n"
     "  onnx-mem run --device t4 train.py\n"},
    {"run", Command::Run, run_script, "Run a PyTorch script without a GPU, and answer for all that it does.",
     "  onnx-mem run --device t4 train.py --epochs 10\n"
     "  onnx-mem run --device l4 --batch 8 --resolution 512 train.py --bs {batch} --size {resolution}\n"
     "  onnx-mem run --save job.onnx notebook.ipynb\n"
     "  onnx-mem run -m package.train\n\n"
     "All after the script is the script's. This runs your code, and is no sandbox.\n"},
    {"tensors", Command::Tensors, run_tensors, "Every tensor: type, shape, bytes and live range.",
     "  onnx-mem tensors model.onnx --batch 8 --format csv\n"},
    {"compare", Command::Compare, run_compare, "Models and sizes side by side.",
     "  onnx-mem compare a.onnx b.onnx --resolution 384,512,768 --device t4\n"},
    {"fit", Command::Fit, run_fit, "What to change so that a model fits a device.",
     "  onnx-mem fit model.onnx --input 8x3x768x768 --device l4 --hold batch\n"},
    {"check", Command::Check, run_check, "Hold models to their budgets, for pre-commit and CI.",
     "  onnx-mem check\n  onnx-mem check model.onnx --mode train --device t4\n"},
    {"init", Command::Init, run_init, "Write a first onnx-mem.toml.", "  onnx-mem init models/*.onnx --mode train\n"},
    {"devices", Command::Devices, run_devices, "The catalogue of devices.", "  onnx-mem devices\n"},
    {"completion", Command::Completion, run_completion, "Completion for bash, zsh or fish.",
     "  source <(onnx-mem completion bash)\n"
     "  source <(onnx-mem completion zsh)\n"
     "  onnx-mem completion fish | source\n"},
}};
// clang-format on

Exit run_completion(const Invocation& invocation) {
  std::vector<CommandName> names;
  names.reserve(kCommands.size());
  for (const Subcommand& each : kCommands) names.push_back({each.name, each.command});
  deliver({}, completion_script(invocation.models.empty() ? "" : invocation.models.front(), names));
  return Exit::Done;
}

bool is_common(const Option& option) {
  return one_of(option.name, {"input", "batch", "resolution", "tokens", "mode", "precision", "base", "remat", "lora",
                              "device", "format", "details", "hold", "limit", "update-baseline", "save"});
}

std::string option_lines(const Option& option) {
  constexpr std::size_t kHelpColumn = 26;
  const std::string usage = fmt::format("  --{} {}", option.name, option.value);
  const std::string indent(kHelpColumn, ' ');
  // The help is wrapped behind a word that stands in for the usage.
  const std::string help = wrapped(fmt::format("{} {}", std::string(kHelpColumn - 1, '.'), option.help), kHelpColumn);
  if (usage.size() < kHelpColumn) return fmt::format("{:<{}}{}", usage, kHelpColumn, help.substr(kHelpColumn));
  std::string words = usage;
  for (std::size_t start = 0; words.size() - start > kScreenWidth;) {
    start = words.rfind('|', start + kScreenWidth - 1) + 1;
    words.insert(start, "\n    ");
  }
  return fmt::format("{}\n{}{}", words, indent, help.substr(kHelpColumn));
}

std::string options_help(Command command, bool all) {
  std::string text = all ? "" : "\nOptions:\n";
  std::string group;
  Strings others;
  for (const Option& option : all_options()) {
    if (!accepts(command, option)) continue;
    if (!all && !is_common(option)) {
      others.push_back(fmt::format("--{}", option.name));
      continue;
    }
    if (const std::string own = split(option.group, ' ').front(); all && std::exchange(group, own) != own)
      text += fmt::format("\n{}:\n", own);
    text += option_lines(option);
  }
  if (others.empty()) return text.ends_with(":\n") ? "" : text;
  return text + "\n" +
         wrapped(
             fmt::format("--help shows only the usual options. --help-all adds: --version {}", fmt::join(others, " ")),
             2);
}

std::string usage_of(const Subcommand& subcommand) {
  if (subcommand.command == Command::Run) return "onnx-mem run [OPTIONS] SCRIPT|NOTEBOOK|-m MODULE [ARGS...]\n";
  if (subcommand.command == Command::Completion) return "onnx-mem completion bash|zsh|fish\n";
  if (subcommand.command == Command::Devices) return "onnx-mem devices [OPTIONS]\n";
  return fmt::format(
      "onnx-mem {}{}MODEL... [OPTIONS]\n"
      "A MODEL is an ONNX file, a hub id, a folder with a config.json, or the name of a timm model.\n",
      subcommand.name, subcommand.name.empty() ? "" : " ");
}

std::string help_of(const Subcommand& subcommand, bool all) {
  std::string text =
      fmt::format("{}\n\nUsage: {}\nExamples:\n{}", subcommand.summary, usage_of(subcommand), subcommand.examples);
  if (subcommand.command == Command::Report) {
    text += "\nCommands, each with its own --help:\n";
    for (const Subcommand& other : std::span(kCommands).subspan(1))
      text += fmt::format("  {:<12}{}\n", other.name, other.summary);
  }
  text += options_help(subcommand.command, all);
  return all ? text +
                   "\n--version prints the version. Exit status: 0 analyzed, 1 over budget (check, fit), 2 not "
                   "analyzed.\n"
             : text;
}

void reject_unknown(Strings extras, const Subcommand& subcommand) {
  std::erase(extras, "--");  // it only ends the options
  if (extras.empty()) return;
  Strings names;
  for (const Option& option : all_options()) {
    if (accepts(subcommand.command, option)) names.push_back(fmt::format("--{}", option.name));
  }
  std::string typed = split(extras.front(), '=').front();
  // Training scripts say --batch-size, whose letters are nearer to --batches.
  if (typed.starts_with("--batch") && typed.ends_with("size")) typed = "--batch";
  throw Error(fmt::format("`{}` is not an option of this command", extras.front()),
              fmt::format("{}see --help-all", suggestion(typed, names)));
}

void check_models(const Invocation& invocation) {
  if (invocation.command > Command::Fit) return;
  if (invocation.models.empty()) throw Error("no model is given", "run `onnx-mem MODEL.onnx`, or see --help");
  Strings names;
  for (const Subcommand& subcommand : std::span(kCommands).subspan(1)) names.emplace_back(subcommand.name);
  const std::string& first = invocation.models.front();
  std::error_code ignored;
  if (first.ends_with(".py") || first.ends_with(".ipynb"))
    throw Error(fmt::format("`{}` is a program, not a model", first), fmt::format("use `onnx-mem run {}`", first));
  if (!contains(first, ".") && !std::filesystem::exists(first, ignored) && !suggestion(first, names).empty()) {
    throw Error(fmt::format("`{}` is neither a file nor a command", first), suggestion(first, names) + "see --help");
  }
}

// Where the options of `run` end, and the script and its own arguments begin.
int start_of_program(int count, const char* const* arguments) {
  int index = 2;
  for (; index < count; ++index) {
    const std::string_view word = arguments[index];
    if (word == "-m" || word == "--" || !word.starts_with('-')) break;
    const auto option =
        std::ranges::find(all_options(), word.substr(std::min<std::size_t>(word.size(), 2)), &Option::name);
    if (option != all_options().end() && option->arity != Arity::Flag) ++index;
  }
  return std::min(index, count);
}

Exit parse_and_run(int count, const char* const* arguments) {
  const Subcommand* subcommand = &kCommands.front();
  for (const Subcommand& each : kCommands) {
    if (count > 1 && each.name == arguments[1]) subcommand = &each;
  }
  Invocation invocation{subcommand->command};
  if (subcommand->command == Command::Run) {
    const int start = start_of_program(count, arguments);
    invocation.program.assign(arguments + start, arguments + std::exchange(count, start));
    if (!invocation.program.empty() && invocation.program.front() == "--")
      invocation.program.erase(invocation.program.begin());
  }
  CLI::App app;
  app.allow_windows_style_options(false);  // a path may start with a slash there too
  app.allow_extras();
  const CLI::Option* help = app.set_help_flag("-h,--help");
  app.set_help_all_flag("--help-all");
  app.set_version_flag("--version", "onnx-mem " ONNX_MEM_VERSION);
  if (subcommand->command != Command::Devices && subcommand->command != Command::Run)
    app.add_option("MODEL", invocation.models);
  for (const Option& option : all_options()) {
    if (!accepts(subcommand->command, option)) continue;
    const std::string name(option.name);
    const auto record = [&invocation, name](const std::string& value) { invocation.options.emplace_back(name, value); };
    if (option.arity == Arity::Flag) {
      app.add_flag_callback("--" + name, [record] { record("true"); });
    } else {
      app.add_option_function<std::string>("--" + name, record)->type_name(option.value)->trigger_on_parse();
    }
  }
  try {
    const int skipped = subcommand->name.empty() ? 0 : 1;
    app.parse(count - skipped, arguments + skipped);
  } catch (const CLI::CallForVersion& version) {
    app.exit(version);
    return Exit::Done;
  } catch (const CLI::Success&) {
    deliver({}, help_of(*subcommand, help->count() == 0));
    return Exit::Done;
  } catch (const CLI::ParseError& error) {
    throw Error(error.what(), "see --help");
  }
  reject_unknown(app.remaining(), *subcommand);
  check_models(invocation);
  protect_inputs(settings_from(invocation.options), invocation.models);
  return subcommand->run(invocation);
}

}  // namespace

Exit run_command_line(int count, const char* const* arguments) {
  try {
    return parse_and_run(count, arguments);
  } catch (const Error& error) {
    print_error(error.what(), error.help());
  } catch (const std::bad_alloc&) {
    print_error("the analysis ran out of memory", "analyze a part of the model");
  } catch (const std::exception& error) {
    print_error(error.what(), "this may be a fault in onnx-mem; please report it with the command that you ran");
  }
  return Exit::Failed;
}

}  // namespace onnx_mem
