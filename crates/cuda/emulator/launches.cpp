// Modules, launches and graphs. A module is a library of its own, built from the same source as its PTX.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <string>

#include "runtime.h"

namespace emulator {

struct Function {
  const Kernel* kernel;
  u32 most_shared = 48 << 10;
  // Whether its PTX was loaded with the instructions of `await_inputs`.
  bool awaits = false;
};

struct Module {
  void* library;
  u32 target;
  std::deque<Function> functions{};
};

struct Node {
  u32 index;
  Launch launch;
  bool awaits;
  std::vector<u32> later{};
  u32 earlier = 0;
};

using Graph = std::deque<Node>;
using Replayable = std::shared_ptr<const Graph>;

// CUDA_KERNEL_NODE_PARAMS_v2
struct Request {
  Function* function;
  Dimensions grid, size;
  u32 shared;
  void **arguments, **extra;
};

// CUlaunchConfig
struct Configuration {
  Dimensions grid, size;
  u32 shared;
  Stream* stream;
  const u32* attributes;
  u32 count;
};

// CUgraphEdgeData
struct Edge {
  u8 from_port, to_port, type, reserved[5];
};

namespace {

Status refuse(const Request& request, Status status, const char* reason) {
  fprintf(stderr, "CUDA emulator: kernel %s, with (%u, %u, %u) blocks of %u threads and %u shared bytes: %s\n",
          request.function->kernel->name, request.grid.x, request.grid.y, request.grid.z, request.size.x,
          request.shared, reason);
  return status;
}

Status accept(const Request& request, Launch& launch) {
  auto [function, grid, size, shared, arguments, extra] = request;
  const Kernel* kernel = function->kernel;
  if (arguments || !extra || extra[0] != (void*)1 || extra[2] != (void*)2 || extra[4])
    die("the argument of %s is not a buffer and its size", kernel->name);
  size_t bytes = *(size_t*)extra[3];
  if (bytes != kernel->params_size)
    die("the argument of %s has %u bytes, and the launch gives %zu", kernel->name, kernel->params_size, bytes);
  if (size.x % 32 || size.y != 1 || size.z != 1) die("a block of %s is not one row of whole warps", kernel->name);
  if (!grid.x || !grid.y || !grid.z || grid.x >> 31 || grid.y >> 16 || grid.z >> 16)
    return refuse(request, INVALID_VALUE, "the grid is empty or too large");
  if (!size.x || size.x > std::min(kernel->most_threads, 1024u))
    return refuse(request, INVALID_VALUE, "the block is empty or beyond the launch bounds");
  if (shared > function->most_shared) return refuse(request, INVALID_VALUE, "that is too much shared memory");
  launch = {kernel, grid, size.x, shared, {(u8*)extra[1], (u8*)extra[1] + bytes}};
  return SUCCESS;
}

Status submit(Stream* stream, std::function<void()> work) {
  static u64 count;
  if (++count == settings().launch_fails) return LAUNCH_OUT_OF_RESOURCES;
  if (count == settings().kernel_fails) work = [] { fault = LAUNCH_FAILED; };
  return enqueue(stream, std::move(work));
}

Status connect(Node* from, Node* to) {
  if (from->index >= to->index) die("an edge of a graph leads backwards");
  if (std::count(from->later.begin(), from->later.end(), to->index)) return INVALID_VALUE;
  from->later.push_back(to->index);
  to->earlier++;
  return SUCCESS;
}

// Half of the replays follow one branch as far as it goes, which an even choice would seldom do.
void replay(const Graph& graph) {
  std::vector<u32> ready, waits;
  for (const Node& node : graph) {
    waits.push_back(node.earlier);
    if (!node.earlier) ready.push_back(node.index);
  }
  bool deep = random_below(2);
  for (u32 fresh = 0; !ready.empty();) {
    std::swap(ready[ready.size() - 1 - random_below(deep && fresh ? fresh : ready.size())], ready.back());
    const Node& node = graph[ready.back()];
    ready.pop_back();
    run(node.launch);
    fresh = 0;
    for (u32 later : node.later)
      if (--waits[later] == 0) ready.push_back(later), fresh++;
  }
}

}  // namespace

API cuModuleLoadDataEx(Module** module, const char* image, u32 count, int* options, void** values) {
  enum { ERROR_LOG = 5, ERROR_LOG_SIZE = 6 };
  ENTER;
  auto fail = [&](const char* reason) {
    if (count == 2 && options[0] == ERROR_LOG && options[1] == ERROR_LOG_SIZE)
      snprintf((char*)values[0], (size_t)values[1], "%s", reason);
    return INVALID_PTX;
  };
  if (settings().compiler_fails) return fail("there is no compiler");
  char name[128];
  u32 target;
  if (sscanf(image, "// module %127s .version %*s .target sm_%u", name, &target) != 2) return fail("a bad header");
  if (target > settings().architecture) return fail("the target is newer than the GPU");
  Dl_info self;
  dladdr(&block, &self);
  std::string path = self.dli_fname;
  path = path.substr(0, path.rfind('/') + 1) + "modules/" + name + ".so";
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) return fail(dlerror());
  *module = new Module{library, target};
  return SUCCESS;
}

// The library stays, since other modules share it.
API cuModuleUnload(Module* module) {
  ENTER;
  delete module;
  return SUCCESS;
}

API cuModuleGetFunction(Function** function, Module* module, const char* name) {
  ENTER;
  auto kernel = (const Kernel*)dlsym(module->library, ("kernel_" + std::string(name)).c_str());
  if (!kernel) return NOT_FOUND;
  auto& all = module->functions;
  auto known = std::find_if(all.begin(), all.end(), [&](auto& other) { return other.kernel == kernel; });
  *function = known != all.end() ? &*known : &all.emplace_back(Function{kernel});
  (*function)->awaits = module->target >= 90;
  return SUCCESS;
}

API cuFuncSetAttribute(Function* function, int attribute, int value) {
  enum { MAX_DYNAMIC_SHARED_SIZE = 8, PREFERRED_CARVEOUT = 9 };
  ENTER;
  if (attribute == PREFERRED_CARVEOUT && value >= -1 && value <= 100) return SUCCESS;
  if (attribute != MAX_DYNAMIC_SHARED_SIZE || (u32)value > MOST_SHARED) return INVALID_VALUE;
  function->most_shared = value;
  return SUCCESS;
}

// The one attribute that is used lets a kernel start early, which none does here.
API cuLaunchKernelEx(const Configuration* configuration, Function* function, void** arguments, void** extra) {
  ENTER;
  auto [grid, size, shared, stream, attributes, count] = *configuration;
  if (count > 1 || (count && attributes[0] != 6)) return INVALID_VALUE;
  if (count && !function->awaits) die("%s starts early, but was loaded for a GPU that cannot", function->kernel->name);
  Launch launch;
  if (Status status = accept({function, grid, size, shared, arguments, extra}, launch)) return status;
  return submit(stream, [launch = std::move(launch)] { run(launch); });
}

API cuGraphCreate(Graph** graph, u32) {
  ENTER;
  *graph = new Graph;
  return SUCCESS;
}

API cuGraphDestroy(Graph* graph) {
  ENTER;
  delete graph;
  return SUCCESS;
}

API cuGraphAddKernelNode_v2(Node** node, Graph* graph, Node** earlier, size_t count, const Request* request) {
  ENTER;
  Launch launch;
  if (Status status = accept(*request, launch)) return status;
  *node = &graph->emplace_back(Node{(u32)graph->size(), std::move(launch), request->function->awaits});
  for (size_t i = 0; i < count; i++)
    if (Status status = connect(earlier[i], *node)) return status;
  return SUCCESS;
}

// A programmatic edge acts as an ordinary one: kernels do not overlap here.
API cuGraphAddDependencies_v2(Graph*, Node** from, Node** to, const Edge* edges, size_t count) {
  ENTER;
  for (size_t i = 0; i < count; i++) {
    if (edges[i].to_port || edges[i].type > 1 || edges[i].type != edges[i].from_port) return INVALID_VALUE;
    if (edges[i].type && !to[i]->awaits)
      die("%s follows a programmatic edge, but was loaded for a GPU that has none", to[i]->launch.kernel->name);
    if (Status status = connect(from[i], to[i])) return status;
  }
  return SUCCESS;
}

API cuGraphInstantiateWithFlags(Replayable** made, Graph* graph, u64) {
  ENTER;
  if (settings().graphs_fail) return OUT_OF_MEMORY;
  *made = new Replayable(new Graph(*graph));
  return SUCCESS;
}

API cuGraphUpload(Replayable*, Stream*) {
  ENTER;
  return SUCCESS;
}

API cuGraphLaunch(Replayable* graph, Stream* stream) {
  ENTER;
  return submit(stream, [kept = *graph] { replay(*kept); });
}

API cuGraphExecDestroy(Replayable* graph) {
  ENTER;
  delete graph;
  return SUCCESS;
}

}  // namespace emulator
