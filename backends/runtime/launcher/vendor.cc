// The calls of NVIDIA's libraries. They are compiled beside cuda.cc, which shortens the wait on first use.
#include "cublas.h"
#include "cudnn.h"
#include "functions.h"

namespace hlo {

std::unique_ptr<LibraryCall> read_library_call(const std::string& library, Reader& in) {
  if (library == "cudnn") return std::make_unique<Convolution>(in);
  if (library == "cublasLt") return std::make_unique<Product>(in);
  if (library == "cufft") return std::make_unique<Transform>(in);
  return std::make_unique<FunctionCall>(in);
}

}  // namespace hlo
