package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"runtime"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// landlockForSockets is the first version of Landlock that can guard Unix sockets by their path.
const landlockForSockets = 9

// confine takes from this thread, and from all that it starts, the ways out that namespaces leave.
func confine() error {
	if err := cmp.Or(
		step("close inherited descriptors", unix.CloseRange(controlFD, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)),
		step("forbid new privileges", unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)),
		step("drop capabilities", dropCapabilities()),
	); err != nil {
		return err
	}
	// A socket in the file system can be reached from any network namespace. Landlock leaves the
	// command its own; without that, it can have none.
	version, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION)
	ownSockets := errno == 0 && version >= landlockForSockets
	if ownSockets {
		if err := forbidOutsideSockets(); err != nil {
			return step("guard Unix sockets", err)
		}
	}
	return step("filter system calls", installFilter(ownSockets))
}

func dropCapabilities() error {
	for capability := uintptr(0); ; capability++ {
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); errors.Is(err, unix.EINVAL) && capability > 0 {
			break
		} else if err != nil {
			return err
		}
	}
	// The ambient set empties with these.
	var none [2]unix.CapUserData
	return unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
}

func forbidOutsideSockets() error {
	// Any ruleset for files forbids renames between folders, unless a rule allows them.
	handled := unix.LandlockRulesetAttr{Handled_access_fs: unix.LANDLOCK_ACCESS_FS_RESOLVE_UNIX | unix.LANDLOCK_ACCESS_FS_REFER}
	ruleset, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, uintptr(unsafe.Pointer(&handled)), unsafe.Sizeof(handled), 0)
	if errno != 0 {
		return errno
	}
	defer unix.Close(int(ruleset))
	root, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(root)
	rule := unix.LandlockPathBeneathAttr{Allowed_access: unix.LANDLOCK_ACCESS_FS_REFER, Parent_fd: int32(root)}
	if _, _, errno = unix.Syscall6(unix.SYS_LANDLOCK_ADD_RULE, ruleset, unix.LANDLOCK_RULE_PATH_BENEATH, uintptr(unsafe.Pointer(&rule)), 0, 0, 0); errno != 0 {
		return errno
	}
	if _, _, errno = unix.Syscall(unix.SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

func installFilter(ownSockets bool) error {
	// These are little-endian, and have no socketcall, whose arguments a filter cannot see.
	architecture, known := map[string]uint32{
		"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64, "riscv64": unix.AUDIT_ARCH_RISCV64,
	}[runtime.GOARCH]
	if !known {
		return fmt.Errorf("there is no filter for %s", runtime.GOARCH)
	}
	raw, err := bpf.Assemble(filter(architecture, ownSockets))
	if err != nil {
		return err
	}
	instructions := make([]unix.SockFilter, len(raw))
	for i, instruction := range raw {
		instructions[i] = unix.SockFilter{Code: instruction.Op, Jt: instruction.Jt, Jf: instruction.Jf, K: instruction.K}
	}
	program := unix.SockFprog{Len: uint16(len(instructions)), Filter: &instructions[0]}
	if _, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}

func filter(architecture uint32, ownSockets bool) []bpf.Instruction {
	// The offsets are those of seccomp_data. The kernel too reads only the low half of these arguments.
	load := func(offset uint32) bpf.Instruction { return bpf.LoadAbsolute{Off: offset, Size: 4} }
	number, arch, first, second := load(0), load(4), load(16), load(24)
	allow := bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}
	refuse := func(errno unix.Errno) bpf.Instruction {
		return bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(errno)}
	}
	among := func(verdict bpf.Instruction, values ...uint32) (tests []bpf.Instruction) {
		for _, value := range values {
			tests = append(tests, bpf.JumpIf{Cond: bpf.JumpEqual, Val: value, SkipFalse: 1}, verdict)
		}
		return tests
	}
	const x32Bit, typeMask = 0x40000000, 0xf
	program := []bpf.Instruction{
		arch, bpf.JumpIf{Cond: bpf.JumpEqual, Val: architecture, SkipTrue: 1}, bpf.RetConstant{Val: unix.SECCOMP_RET_KILL_PROCESS},
		number, bpf.JumpIf{Cond: bpf.JumpGreaterOrEqual, Val: x32Bit, SkipFalse: 1}, refuse(unix.ENOSYS),
	}
	judge := func(call uint32, prepare, tests []bpf.Instruction, otherwise bpf.Instruction) {
		program = append(program, bpf.JumpIf{Cond: bpf.JumpEqual, Val: call, SkipFalse: uint8(len(prepare) + len(tests) + 1)})
		program = append(append(append(program, prepare...), tests...), otherwise)
	}
	// A ring makes sockets without a system call, and keyrings are shared with the host.
	program = append(program, among(refuse(unix.ENOSYS), unix.SYS_IO_URING_SETUP, unix.SYS_KEYCTL, unix.SYS_ADD_KEY, unix.SYS_REQUEST_KEY)...)
	// These would type into the terminal, or take it over.
	judge(unix.SYS_IOCTL, []bpf.Instruction{second}, among(refuse(unix.EPERM), unix.TIOCSTI, unix.TIOCLINUX, unix.TIOCSETD, unix.TIOCCONS), allow)
	// Some families, such as vsock, know no namespaces.
	families := []uint32{unix.AF_INET, unix.AF_INET6, unix.AF_NETLINK}
	if ownSockets {
		families = append(families, unix.AF_UNIX)
	} else {
		// One of a pair of datagram sockets could still send to any path.
		judge(unix.SYS_SOCKETPAIR, []bpf.Instruction{second, bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: typeMask}},
			among(allow, unix.SOCK_STREAM, unix.SOCK_SEQPACKET), refuse(unix.EACCES))
	}
	judge(unix.SYS_SOCKET, []bpf.Instruction{first}, among(allow, families...), refuse(unix.EAFNOSUPPORT))
	return append(program, allow)
}
