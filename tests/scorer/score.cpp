// Scores the Criteo rows on standard input with the model.pt that its argument names.
#include <torch/csrc/jit/serialization/import.h>

#include <cmath>
#include <cstdio>
#include <iostream>
#include <sstream>

int main(int, char** argv) {
  std::vector<float> dense;
  std::vector<int64_t> ids;
  int64_t rows = 0;
  for (std::string line, field; std::getline(std::cin, line); ++rows) {
    std::istringstream fields(line + "\t");
    for (int column = 0; std::getline(fields, field, '\t'); ++column) {
      if (column > 13) {
        ids.push_back(field.empty() ? -1 : std::stoll(field, nullptr, 16));
      } else if (column > 0) {
        dense.push_back(field.empty() ? NAN : std::stof(field));
      }
    }
  }
  c10::InferenceMode no_gradients;
  auto model = torch::jit::load(argv[1]);
  auto scores = model.forward({at::from_blob(dense.data(), {rows, 13}),
                               at::from_blob(ids.data(), {rows, 26}, at::kLong)}).toTensor();
  for (int64_t row = 0; row < rows; ++row) std::printf("%.9f\n", scores[row].item<float>());
}
