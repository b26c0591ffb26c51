// A plan, as people and as programs read it.
#pragma once

#include "plan/prediction.h"

namespace flatshard::cli {

struct Plan {
  plan::Hardware hardware;
  plan::Prediction chosen;
  plan::ModelSize size = {};
  double network_bytes = 0;
  double tokens = 0;            // Of the whole run.
  std::string suggestion = {};  // If it does not fit.
  std::vector<std::string> notes = {};
  // From a search.
  std::vector<plan::Prediction> ranking = {};
  std::string command = {};
};

std::string plan_text(const Plan& plan);
std::string plan_json(const Plan& plan);

}  // namespace flatshard::cli
