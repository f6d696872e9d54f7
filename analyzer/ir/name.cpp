#include "analyzer/ir/name.h"

#include <boost/unordered/unordered_flat_map.hpp>

#include <deque>
#include <mutex>

namespace onnx_mem {
namespace {

class Texts {
 public:
  const std::string* kept(std::string_view text) {
    const std::scoped_lock lock(mutex_);
    if (const auto known = places_.find(text); known != places_.end()) return known->second;
    const std::string& copy = texts_.emplace_back(text);
    return places_[copy] = &copy;
  }

 private:
  std::mutex mutex_;
  std::deque<std::string> texts_;
  boost::unordered_flat_map<std::string_view, const std::string*> places_;
};

Texts& all_texts() {
  static Texts& texts = *new Texts;  // never destroyed, which would only delay the exit
  return texts;
}

}  // namespace

Symbol::Symbol(std::string_view text) : text_(text.empty() ? nullptr : all_texts().kept(text)) {}

const char* Name::joined(const char* first, const char* second) {
  // There are few pairs of suffixes, so each thread finds them without the lock.
  thread_local boost::unordered_flat_map<std::pair<const void*, const void*>, const char*> known;
  const char*& both = known[{first, second}];
  if (both == nullptr) both = all_texts().kept(std::string(first) + second)->c_str();
  return both;
}

}  // namespace onnx_mem
