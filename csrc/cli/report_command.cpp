#include "cli/report_command.h"

#include <memory>

#include "report/report.h"

namespace flatshard::cli {

Command report_command() {
  const auto options = std::make_shared<ReportOptions>();
  ReportOptions& o = *options;
  Command command{"report", "Draw one run, or several side by side, as one HTML page",
                  "flatshard report RUN_DIR... [--to FILE]"};
  command.table.group("Options");
  command.table.add("runs", ValueKind::kPositional, "RUN_DIR",
                    "The --out of a run, which need not have finished",
                    [&o](const std::string& typed) { o.runs.emplace_back(typed); });
  command.table.path("to", o.to, "FILE",
                     "The page [report.html in the run's folder, or for several runs in this one]");
  command.run = [options](ProcessGroup& group) {
    agree(group, [&] {
      if (group.rank() == 0) write_report(*options);
    });
  };
  return command;
}

}  // namespace flatshard::cli
