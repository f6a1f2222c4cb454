#include "channel.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <vector>

namespace standin {
namespace {

struct Call {
  char name[96];
  Words words;
};

struct Command {
  enum Kind : Word { kReturn, kRead, kWrite, kProbe, kMap } kind;
  Word address;  // or the status, for kReturn
  Word nbytes;
};

struct Channel {
  std::mutex turn;
  std::vector<Call> deferred;
  int socket = -1;
  std::atomic<pid_t> owner{0};
};

// Never destroyed, since the destructors of a program's globals make calls.
Channel& channel() {
  static Channel* const instance = new Channel;
  return *instance;
}

thread_local cudaError_t last_error = cudaSuccess;
std::atomic<cudaError_t> kernel_failure{cudaSuccess};

[[noreturn]] void quit(const char* why) {
  std::fflush(stdout);
  std::fprintf(stderr, "warpstore: %s\n", why);
  _exit(2);
}

template <typename Transfer>
void transfer(Word address, Word nbytes, Transfer step) {
  while (nbytes) {
    ssize_t moved = step(reinterpret_cast<void*>(address), nbytes);
    if (moved < 0 && errno == EINTR) continue;
    if (moved < 0 && errno == EFAULT) quit("a CUDA call was given a bad host pointer or size");
    if (moved <= 0) quit("the process that served this program's CUDA calls has gone");
    address += moved;
    nbytes -= moved;
  }
}

void send_bytes(Word address, Word nbytes) {
  transfer(address, nbytes,
           [](void* at, Word n) { return send(channel().socket, at, n, MSG_NOSIGNAL); });
}

void receive_bytes(Word address, Word nbytes) {
  transfer(address, nbytes, [](void* at, Word n) { return recv(channel().socket, at, n, 0); });
}

void answer(Word word) { send_bytes(Word(&word), sizeof word); }

void connect_to_warpstore() {
  const char* name = std::getenv("WARPSTORE_PROGRAM_SOCKET");
  sockaddr_un address = {AF_UNIX, {}};
  if (!name || std::strlen(name) + 1 >= sizeof address.sun_path) {
    quit(
        "this program is linked to warpstore's stand-in for the CUDA runtime; "
        "run it with `warpstore check PROGRAM -- ARGUMENTS`");
  }
  std::strcpy(address.sun_path + 1, name);  // the leading zero keeps it out of the file system
  socklen_t length = offsetof(sockaddr_un, sun_path) + 1 + std::strlen(name);
  channel().socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  while (connect(channel().socket, reinterpret_cast<sockaddr*>(&address), length)) {
    if (errno != EINTR) quit("cannot reach the process that serves this program's CUDA calls");
  }
  channel().owner = getpid();
}

bool is_mapped(Word address) {
  Word page = sysconf(_SC_PAGESIZE);
  return msync(reinterpret_cast<void*>(address / page * page), page, MS_ASYNC) == 0;
}

int receive_file() {
  char byte;
  iovec data = {&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))];
  msghdr message = {nullptr, 0, &data, 1, control, sizeof control, 0};
  transfer(Word(&byte), 1, [&](void*, Word) { return recvmsg(channel().socket, &message, 0); });
  int file = -1;
  if (cmsghdr* header = CMSG_FIRSTHDR(&message)) std::memcpy(&file, CMSG_DATA(header), sizeof file);
  return file;
}

bool map_shared(Word address, Word nbytes) {
  int file = receive_file();
  void* wanted = reinterpret_cast<void*>(address);
  void* got = mmap(wanted, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
  close(file);
  if (got != wanted && got != MAP_FAILED) munmap(got, nbytes);
  return got == wanted;
}

cudaError_t converse(const Call& call) {
  send_bytes(Word(&call), sizeof call);
  for (;;) {
    Command command;
    receive_bytes(Word(&command), sizeof command);
    switch (command.kind) {
      case Command::kReturn:
        return cudaError_t(command.address);
      case Command::kRead:
        send_bytes(command.address, command.nbytes);
        break;
      case Command::kWrite:
        receive_bytes(command.address, command.nbytes);
        break;
      case Command::kProbe:
        answer(is_mapped(command.address));
        break;
      case Command::kMap:
        answer(map_shared(command.address, command.nbytes));
        break;
    }
  }
}

Call make_call(const char* name, const Words& words) {
  Call call = {{}, words};
  std::strncpy(call.name, name, sizeof call.name - 1);
  return call;
}

}  // namespace

cudaError_t call(const char* name, const Words& words) { return note(call_driver(name, words)); }

cudaError_t call_driver(const char* name, const Words& words) {
  Channel& state = channel();
  // As with CUDA itself, a forked child cannot use its parent's context.
  if (state.owner && state.owner != getpid()) return cudaErrorInitializationError;
  // A kernel prints from another process, and must not overtake what this one has buffered.
  if (std::strstr(name, "Launch")) std::fflush(stdout);
  std::lock_guard<std::mutex> held(state.turn);
  if (!state.owner) connect_to_warpstore();
  for (const Call& earlier : state.deferred) converse(earlier);
  state.deferred.clear();
  return converse(make_call(name, words));
}

void defer(const char* name, const Words& words) {
  std::lock_guard<std::mutex> held(channel().turn);
  channel().deferred.push_back(make_call(name, words));
}

cudaError_t note(cudaError_t status) {
  if (status == cudaErrorIllegalAddress || status == cudaErrorAssert ||
      status == cudaErrorLaunchFailure) {
    kernel_failure = status;
  }
  if (status != cudaSuccess) last_error = status;
  return status;
}

}  // namespace standin

cudaError_t cudaPeekAtLastError() {
  cudaError_t failure = standin::kernel_failure;
  return failure != cudaSuccess ? failure : standin::last_error;
}

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  standin::last_error = cudaSuccess;
  return error;
}
