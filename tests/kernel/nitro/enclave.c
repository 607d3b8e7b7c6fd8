// Stands in for nitro-cli, which no package registry has. It makes the same calls, in the same order.
//
//   enclave run MIB         start an enclave from hardpoint's variables, and stay until it ends
//   enclave reach SLOT CPU  try each way that the device file might offer to a neighbour's enclave
//   enclave local-cid       ask /dev/vsock, as a proxy does
//
// A call that fails prints "CALL: errno N".
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/nitro_enclaves.h>
#include <linux/vm_sockets.h>

static const int PAGE_SHIFTS[] = {30, 21}; // 1Gi, then 2Mi

static long report(const char *call, long result) {
  if (result == -1)
    printf("%s: errno %d\n", call, errno);
  return result;
}

static long require(const char *call, long result) {
  if (report(call, result) == -1)
    exit(1);
  return result;
}

static long variable(const char *name, long otherwise) {
  const char *text = getenv(name);
  return text ? atol(text) : otherwise;
}

static int open_device(void) { return require("open", open("/dev/nitro_enclaves", O_RDWR)); }

// Takes the largest page that fits, and a smaller one if there is none.
static struct ne_user_memory_region map_page(long missing) {
  long address = -1, size = 0;
  for (size_t i = 0; address == -1 && i < sizeof PAGE_SHIFTS / sizeof *PAGE_SHIFTS; i++) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB | PAGE_SHIFTS[i] << MAP_HUGE_SHIFT;
    size = 1L << PAGE_SHIFTS[i];
    if (size <= missing)
      address = (long)mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  }
  return (struct ne_user_memory_region){.memory_size = size, .userspace_addr = require("mmap", address)};
}

static void stop(int signal) { _exit(0); }

static int run(long mebibytes) {
  signal(SIGTERM, stop); // process 1 of a container has no default action
  __u64 slot;
  int enclave = require("NE_CREATE_VM", ioctl(open_device(), NE_CREATE_VM, &slot));
  struct ne_image_load_info image = {.flags = NE_EIF_IMAGE};
  require("NE_GET_IMAGE_LOAD_INFO", ioctl(enclave, NE_GET_IMAGE_LOAD_INFO, &image));

  for (long missing = mebibytes << 20; missing > 0;) {
    struct ne_user_memory_region region = map_page(missing);
    require("NE_SET_USER_MEMORY_REGION", ioctl(enclave, NE_SET_USER_MEMORY_REGION, &region));
    missing -= region.memory_size;
  }
  for (long count = variable("NITRO_ENCLAVES_CPUS", 2); count > 0; count--) {
    __u32 any_cpu = 0;
    require("NE_ADD_VCPU", ioctl(enclave, NE_ADD_VCPU, &any_cpu));
  }

  require("socket", socket(AF_VSOCK, SOCK_STREAM, 0)); // where nitro-cli hears that the enclave has booted
  struct ne_enclave_start_info start = {.enclave_cid = variable("NITRO_ENCLAVES_CID", 0)};
  require("NE_START_ENCLAVE", ioctl(enclave, NE_START_ENCLAVE, &start));
  printf("running with CID %llu\n", start.enclave_cid);

  struct pollfd ending = {.fd = enclave, .events = POLLHUP};
  require("poll", poll(&ending, 1, -1));
  puts("the enclave has ended");
  return 1;
}

static int reach(__u64 slot, __u32 cpu) {
  int device = open_device();
  struct ne_enclave_start_info start = {0};
  report("NE_START_ENCLAVE on the file", ioctl(device, NE_START_ENCLAVE, &start));
  report("NE_ADD_VCPU on the file", ioctl(device, NE_ADD_VCPU, &cpu));
  report("mmap of the file", (long)mmap(NULL, 4096, PROT_READ, MAP_SHARED, device, 0));

  __u64 given = slot;
  int enclave = require("NE_CREATE_VM", ioctl(device, NE_CREATE_VM, &given));
  printf("NE_CREATE_VM: %s slot\n", given == slot ? "the neighbour's" : "a new");
  report("NE_ADD_VCPU of the neighbour's CPU", ioctl(enclave, NE_ADD_VCPU, &cpu));
  return 0;
}

static int local_cid(void) {
  unsigned cid;
  int vsock = require("open", open("/dev/vsock", O_RDONLY));
  require("IOCTL_VM_SOCKETS_GET_LOCAL_CID", ioctl(vsock, IOCTL_VM_SOCKETS_GET_LOCAL_CID, &cid));
  printf("local CID %u\n", cid);
  return 0;
}

int main(int count, char **arguments) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  if (count == 3 && !strcmp(arguments[1], "run"))
    return run(atol(arguments[2]));
  if (count == 4 && !strcmp(arguments[1], "reach"))
    return reach(atol(arguments[2]), atol(arguments[3]));
  if (count == 2 && !strcmp(arguments[1], "local-cid"))
    return local_cid();
  return 2;
}
