#include "eager/ledger.h"

#include <ctime>
#include <deque>
#include <map>
#include <tuple>

#include "core/lock.h"
#include "eager/host.h"

namespace bridge::eager::ledger {
namespace {

int64_t now(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

template <typename Text>
auto key_of(const BasicLabel<Text>& label) {
  using View = std::string_view;
  return std::tuple(label.share, View(label.op), View(label.reason), View(label.flush),
                    View(label.line));
}

// The shared lock guards these.
auto& all = *new std::deque<Account>;
auto& by_label = *new std::map<decltype(key_of(Label{})), Account*>;
auto& background = *new std::vector<Amount>;  // by account, of all threads without Python

struct Thread {
  const bool has_python = host::is_python_thread();
  Account* innermost = nullptr;
  int depth = 0;  // of the spans that charge
  int64_t charged = 0, in_spans_on_cpu = 0;
  std::vector<Amount> amounts;  // by account
  std::map<const Account*, Amount> unplaced;
};
thread_local Thread this_thread;

Account* account_for(const Label& label) {
  const auto lock = lock_shared_state();
  if (const auto found = by_label.find(key_of(label)); found != by_label.end())
    return found->second;
  using Text = std::string;
  const auto& [share, op, reason, flush, line] = label;
  all.push_back({all.size(), {share, Text(op), Text(reason), Text(flush), Text(line)}, {}});
  return by_label[key_of(all.back().label)] = &all.back();
}

void charge(Account& account, Amount more) {
  Thread& thread = this_thread;
  const auto lock = lock_shared_state();
  std::vector<Amount>& amounts = thread.has_python ? thread.amounts : background;
  amounts.resize(all.size());
  amounts[account.number] += more;
  account.total += more;
}

void add_changes(const std::vector<Amount>& amounts, std::vector<Amount>& before,
                 bool is_background, std::vector<int64_t>& changes) {
  before.resize(amounts.size());
  for (size_t i = 0; i < amounts.size(); ++i) {
    if (amounts[i].count == before[i].count) continue;
    changes.insert(changes.end(),
                   {static_cast<int64_t>(i), is_background, amounts[i].count - before[i].count,
                    amounts[i].nanoseconds - before[i].nanoseconds});
    before[i] = amounts[i];
  }
}

}  // namespace

void Span::begin(const Label& given) {
  Thread& thread = this_thread;
  Label label = given;
  if ((outer_ = thread.innermost)) {
    const auto& around = outer_->label;
    if (around.share == Share::kCompiling || around.share == Share::kData) return;
    if (label.reason.empty()) label.reason = around.reason;
    if (label.flush.empty()) label.flush = around.flush;
    if (label.line.empty()) label.line = around.line;
  }
  thread.innermost = account_for(label);
  is_open_ = true;
  if (label.share == Share::kPython) return;
  charged_before_ = thread.charged;
  start_ = now(CLOCK_MONOTONIC);
  if (!thread.depth++) start_on_cpu_ = now(CLOCK_THREAD_CPUTIME_ID);  // which is a system call
}

void Span::end() {
  Thread& thread = this_thread;
  Account* const account = std::exchange(thread.innermost, outer_);
  if (!account || account->label.share == Share::kPython) return;
  const int64_t spent = now(CLOCK_MONOTONIC) - start_ - (thread.charged - charged_before_);
  if (!--thread.depth) thread.in_spans_on_cpu += now(CLOCK_THREAD_CPUTIME_ID) - start_on_cpu_;
  thread.charged += spent;
  if (thread.has_python && account->label.line.empty() && !account->label.flush.empty()) {
    thread.unplaced[account] += {1, spent};
  } else {
    charge(*account, {1, spent});
  }
}

bool has_unplaced() { return !this_thread.unplaced.empty(); }

void place(std::string_view line) {
  for (const auto& [account, amount] : std::exchange(this_thread.unplaced, {})) {
    const auto& label = account->label;
    charge(*account_for({label.share, label.op, label.reason, label.flush, line}), amount);
  }
}

void blame(std::string_view reason) {
  if (Account*& account = this_thread.innermost) {
    const auto& label = account->label;
    account = account_for({label.share, label.op, reason, label.flush, label.line});
  }
}

std::vector<Account> accounts() {
  const auto lock = lock_shared_state();
  return {all.begin(), all.end()};
}

std::vector<int64_t> LapTimer::lap() {
  const Thread& thread = this_thread;
  const int64_t time = now(CLOCK_MONOTONIC);
  const int64_t in_python = now(CLOCK_THREAD_CPUTIME_ID) - thread.in_spans_on_cpu;
  std::vector<int64_t> changes{time - std::exchange(time_, time),
                               in_python - std::exchange(in_python_, in_python)};
  add_changes(thread.amounts, own_, false, changes);
  const auto lock = lock_shared_state();
  add_changes(background, background_, true, changes);
  return changes;
}

}  // namespace bridge::eager::ledger
