#pragma once

#include <string>
#include <vector>

namespace jaxnorm::cuda {

// What the kernels were compiled for, and with.
struct Images {
  std::vector<int> machine_code;  // architectures, such as 90
  int ptx;
  int toolkit;  // as CUDART_VERSION gives it
};

// Empty if the kernels can run on these devices, else why not. It creates no context.
std::string Probe(const Images& images, const std::vector<int>& devices);

}  // namespace jaxnorm::cuda
