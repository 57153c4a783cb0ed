// SPDX-License-Identifier: GPL-2.0-only
/* Run a real-mode guest under KVM that adds two numbers, and print the sum that it sends. */
#include <err.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#define CHECK(call) ({ long result = (call); if (result == -1) err(1, #call); result; })

static const unsigned char code[] = {
	0x00, 0xd8,	/* add %bl, %al */
	0xe6, 0x10,	/* out %al, $0x10 */
};

static unsigned char memory[4096] __attribute__((aligned(4096)));

int main(void)
{
	struct kvm_userspace_memory_region region = {
		.memory_size = sizeof(memory),
		.userspace_addr = (unsigned long)memory,
	};
	struct kvm_regs regs = { .rax = 40, .rbx = 2, .rflags = 2 };
	int kvm = CHECK(open("/dev/kvm", O_RDWR));
	int vm = CHECK(ioctl(kvm, KVM_CREATE_VM, 0));
	int cpu = CHECK(ioctl(vm, KVM_CREATE_VCPU, 0));
	long size = CHECK(ioctl(kvm, KVM_GET_VCPU_MMAP_SIZE, 0));
	struct kvm_run *run = (void *)CHECK((long)mmap(NULL, size, PROT_READ, MAP_SHARED, cpu, 0));
	struct kvm_sregs sregs;

	memcpy(memory, code, sizeof(code));
	CHECK(ioctl(vm, KVM_SET_USER_MEMORY_REGION, &region));
	CHECK(ioctl(cpu, KVM_GET_SREGS, &sregs));
	sregs.cs.base = sregs.cs.selector = 0;
	CHECK(ioctl(cpu, KVM_SET_SREGS, &sregs));
	CHECK(ioctl(cpu, KVM_SET_REGS, &regs));
	CHECK(ioctl(cpu, KVM_RUN, 0));
	if (run->exit_reason != KVM_EXIT_IO)
		errx(1, "exit reason %u", run->exit_reason);
	printf("%d\n", ((unsigned char *)run)[run->io.data_offset]);
	return 0;
}
