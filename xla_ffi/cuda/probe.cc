#include "xla_ffi/cuda/probe.h"

#include <cuda_runtime_api.h>

#include <algorithm>

#include "xla_ffi/cuda/device.h"

namespace jaxnorm::cuda {
namespace {

constexpr int kOldestToolkit = 12000;

std::string Version(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string ProbeDevice(const Images& images, int device, int driver) {
  int major, minor;
  cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (error == cudaSuccess) {
    error = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  }
  if (error != cudaSuccess) return cudaGetErrorString(error);

  const int architecture = major * 10 + minor;
  const std::string name = std::to_string(architecture);
  const std::string gpu = "GPU " + std::to_string(device) + " is sm_" + name;
  if (architecture < kOldestArchitecture) {
    return gpu + ", and the kernels need sm_" + std::to_string(kOldestArchitecture) +
           " (a T4) or later";
  }
  // Machine code runs on later minor versions. PTX runs on anything later, but only a driver as
  // new as the compiler can translate it.
  auto runs = [&](int built) { return built / 10 == major && built <= architecture; };
  const bool has_ptx = images.ptx <= architecture;
  if (std::any_of(images.machine_code.begin(), images.machine_code.end(), runs) ||
      (has_ptx && driver >= images.toolkit)) {
    return "";
  }
  return gpu + ", which the kernels were not built for; reinstall with JAXNORM_CUDA_ARCHS=" + name +
         (has_ptx ? ", or update the driver to one for CUDA " + Version(images.toolkit) : "");
}

// Machine code runs on any driver of its toolkit's major version, or of a later one.
std::string ProbeDriver(int toolkit, int driver) {
  if (driver == 0) return "no NVIDIA driver is installed";
  if (driver / 1000 >= toolkit / 1000) return "";
  return "the driver supports CUDA " + Version(driver) + ", and the kernels were built with " +
         Version(toolkit) + "; update the driver to one for CUDA " +
         std::to_string(toolkit / 1000) +
         (driver >= kOldestToolkit
              ? ", or rebuild jaxnorm with the nvcc of CUDA " + std::to_string(driver / 1000)
              : "");
}

}  // namespace

std::string Probe(const Images& images, const std::vector<int>& devices) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (std::string cause = ProbeDriver(images.toolkit, driver); !cause.empty()) return cause;
  for (int device : devices) {
    const std::string cause = ProbeDevice(images, device, driver);
    if (!cause.empty()) return cause;
  }
  return "";
}

}  // namespace jaxnorm::cuda
