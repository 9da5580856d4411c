// PyTorch loads the NCCL of its own wheel, and the loader gives that copy to whoever then asks for
// the name. Where the mock is preloaded, this gives them the mock instead.

#include <dlfcn.h>

#include <cstring>

#include "mock.h"

using Open = void* (*)(const char*, int);

__attribute__((noinline)) static const char* redirect(const char* name) {
    if (!name || strcmp(name, "libnccl.so.2") != 0) return name;
    Dl_info own;
    require(dladdr((void*)redirect, &own), "the mock finds its own file");
    return own.dli_fname;
}

// The loader searches the paths of whoever it would return to, so this must end in a tail call.
extern "C" void* dlopen(const char* name, int flags) {
    const Open open = (Open)dlsym(RTLD_NEXT, "dlopen");
    return open(redirect(name), flags);
}
