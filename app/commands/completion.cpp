#include "app/commands/completion.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analyzer/ir/error.h"
#include "analyzer/ir/text.h"

namespace onnx_mem {
namespace {

// The words that an option takes. Those in capitals stand for free text.
Strings choices_of(const Option& option) {
  Strings words;
  if (option.name == "device") {
    const Catalogue catalogue;
    for (const Device& device : catalogue.devices()) words.push_back(device.id);
    return words;
  }
  if (!contains(option.value, "|")) return {};
  words = split(option.value, '|');
  std::erase_if(words, [](const std::string& word) { return word != lowercase(word); });
  return words;
}

Strings flags_of(Command command) {
  Strings flags{"--help", "--help-all"};
  for (const Option& option : all_options()) {
    if (accepts(command, option)) flags.push_back(fmt::format("--{}", option.name));
  }
  return flags;
}

Strings names_of(std::span<const CommandName> commands) {
  Strings names;
  for (const CommandName& each : commands.subspan(1)) names.emplace_back(each.name);
  return names;
}

// Sets `offers` from `previous`, `current`, `command` and `is_first`, in the syntax that bash and zsh share.
std::string choose_offers(std::span<const CommandName> commands) {
  std::string text = "  case $previous in\n";
  for (const Option& option : all_options()) {
    if (const Strings choices = choices_of(option); !choices.empty())
      text += fmt::format("    --{}) offers='{}' ;;\n", option.name, fmt::join(choices, " "));
  }
  text += "  esac\n  if [[ $current == -* ]]; then\n    case $command in\n";
  for (const CommandName& each : commands.subspan(1))
    text += fmt::format("      {}) offers='{}' ;;\n", each.name, fmt::join(flags_of(each.command), " "));
  return text + fmt::format("      *) offers='{}' ;;\n    esac\n  elif ((is_first)); then\n    offers='{}'\n  fi\n",
                            fmt::join(flags_of(Command::Report), " "), fmt::join(names_of(commands), " "));
}

std::string for_bash(std::span<const CommandName> commands) {
  return "_onnx_mem() {\n"
         "  local current=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]} command=${COMP_WORDS[1]}\n"
         "  local is_first=$((COMP_CWORD == 1)) offers=\n" +
         choose_offers(commands) +
         "  COMPREPLY=($(compgen -W \"$offers\" -- \"$current\"))\n"
         "  if ((is_first)); then\n"
         "    compopt -o filenames 2>/dev/null\n"
         "    while IFS= read -r; do COMPREPLY+=(\"$REPLY\"); done < <(compgen -f -- \"$current\")\n"
         "  fi\n"
         "}\n"
         "complete -o default -F _onnx_mem onnx-mem\n";
}

std::string for_zsh(std::span<const CommandName> commands) {
  return "_onnx_mem() {\n"
         "  local current=${words[CURRENT]} previous=${words[CURRENT-1]} command=${words[2]}\n"
         "  local is_first=$((CURRENT == 2)) offers=\n" +
         choose_offers(commands) +
         "  compadd -- ${=offers}\n"
         "  if [[ -z $offers ]] || ((is_first)); then _files; fi\n"
         "}\n"
         "compdef _onnx_mem onnx-mem\n";
}

std::string for_fish(std::span<const CommandName> commands) {
  const Strings names = names_of(commands);
  std::string text = fmt::format("complete -c onnx-mem -n __fish_use_subcommand -a '{}'\n", fmt::join(names, " "));
  for (const Option& option : all_options()) {
    Strings refusing;
    Strings taking;
    for (const CommandName& each : commands.subspan(1))
      (accepts(each.command, option) ? taking : refusing).emplace_back(each.name);
    const bool is_of_main = accepts(Command::Report, option);
    const Strings choices = choices_of(option);
    std::string value = choices.empty() ? " -r" : fmt::format(" -x -a '{}'", fmt::join(choices, " "));
    if (option.arity == Arity::Flag) value.clear();
    text += fmt::format("complete -c onnx-mem -n '{}__fish_seen_subcommand_from {}' -l {}{} -d '{}'\n",
                        is_of_main ? "not " : "", fmt::join(is_of_main ? refusing : taking, " "), option.name, value,
                        fmt::join(split(option.help, '\''), "\\'"));
  }
  return text;
}

}  // namespace

std::string completion_script(const std::string& shell, std::span<const CommandName> commands) {
  if (shell == "bash") return for_bash(commands);
  if (shell == "zsh") return for_zsh(commands);
  if (shell == "fish") return for_fish(commands);
  throw Error(shell.empty() ? "no shell is named" : fmt::format("there is no completion for `{}`", shell),
              "use `onnx-mem completion bash`, zsh or fish");
}

}  // namespace onnx_mem
