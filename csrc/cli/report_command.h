#pragma once

#include "cli/commands.h"

namespace flatshard::cli {

Command report_command();

}  // namespace flatshard::cli
