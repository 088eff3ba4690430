package kubetest

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
)

// supervise runs a program until its own input ends, and then removes the program's folder. The
// input ends with the test binary however that dies, so the tests need no hook at their exit.
const supervise = `
trap '' HUP INT TERM
folder=$1; shift
exec 3<&0
"$@" 3<&- & child=$!
{ read -r _ <&3; kill -9 "$child"; } & reaper=$!
wait "$child"
kill -9 "$reaper" 2>/dev/null
rm -rf "$folder"
`

// process is a program that dies with the test binary.
type process struct {
	name     string
	lifeline io.Closer
	// log has no name, so that it outlasts the folder.
	log    *os.File
	exited chan struct{}
}

// startProcess runs a program in a new folder, which holds the given files.
func startProcess(name string, files map[string][]byte, args ...string) (p *process, err error) {
	folder, err := os.MkdirTemp("", "sendling-"+name+"-")
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = os.RemoveAll(folder)
		}
	}()
	for file, content := range files {
		if err := os.WriteFile(folder+"/"+file, content, 0o600); err != nil {
			return nil, err
		}
	}
	p = &process{name: name, exited: make(chan struct{})}
	if p.log, err = os.CreateTemp(folder, "log"); err != nil {
		return nil, err
	}
	cmd := exec.Command("sh", append([]string{"-c", supervise, "sh", folder, name}, args...)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = folder, p.log, p.log
	// etcd reads its settings from variables too.
	cmd.Env = []string{"PATH=" + os.Getenv("PATH")}
	if p.lifeline, err = cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = cmd.Wait()
		close(p.exited)
	}()
	return p, nil
}

func (p *process) stop() {
	_ = p.lifeline.Close()
	<-p.exited
	_ = p.log.Close()
}

// failure returns an error that ends with the last of the program's output.
func (p *process) failure(what string) error {
	tail := make([]byte, 4096)
	end, _ := p.log.Seek(0, io.SeekEnd)
	n, _ := p.log.ReadAt(tail, max(end-int64(len(tail)), 0))
	return fmt.Errorf("%s %s:\n%s", p.name, what, tail[:n])
}

// freePorts returns different ports of loopback that were free a moment ago.
func freePorts(n int) ([]int, error) {
	ports := make([]int, n)
	for i := range ports {
		l, err := net.Listen("tcp4", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer l.Close()
		ports[i] = l.Addr().(*net.TCPAddr).Port
	}
	return ports, nil
}
