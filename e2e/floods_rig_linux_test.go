package e2e

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"golang.org/x/sys/unix"
)

// floodHeadroom is what a proxy may allocate beyond what it has when it is ready.
const floodHeadroom = 192 << 20

// startCappedProxy returns a proxy that dies if it outgrows its headroom. The race detector's
// own memory would count, so under it there is no cap.
func startCappedProxy(t *testing.T, bootstrap string) *proxy {
	t.Helper()
	p := startProxy(t, bootstrap, "-l", "info", "--concurrency", "2")
	if !raceEnabled() {
		var kib uint64
		_, figure, _ := strings.Cut(p.procFile("status"), "VmData:")
		must(fmt.Sscan(figure, &kib))(t)
		p.setLimit(unix.RLIMIT_DATA, kib<<10+floodHeadroom)
	}
	return p
}

func (p *proxy) procFile(name string) string {
	return string(must(os.ReadFile(fmt.Sprintf("/proc/%d/%s", p.cmd.Process.Pid, name)))(p.t))
}

func (p *proxy) setLimit(resource int, soft uint64) {
	p.t.Helper()
	var limit unix.Rlimit
	err := unix.Prlimit(p.cmd.Process.Pid, resource, nil, &limit)
	if limit.Cur = soft; err == nil {
		err = unix.Prlimit(p.cmd.Process.Pid, resource, &limit, nil)
	}
	if err != nil {
		p.t.Fatal(err)
	}
}

// floodSilentServer completes TCP handshakes, and never reads.
func floodSilentServer(t *testing.T) string {
	l := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { _ = l.Close() })
	return l.Addr().String()
}

// floodHangAtPath answers "ok", except that it never answers /hang.
func floodHangAtPath(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/hang" {
		<-r.Context().Done()
	}
	_, _ = io.WriteString(w, "ok")
}

// floodPeer is one end of an HTTP/2 connection, frame by frame.
type floodPeer struct {
	*http2.Framer
	conn net.Conn
	out  *bufio.Writer
}

func newFloodPeer(conn net.Conn) *floodPeer {
	_ = conn.SetDeadline(time.Now().Add(patience))
	out := bufio.NewWriterSize(conn, 32<<10)
	return &floodPeer{http2.NewFramer(out, bufio.NewReader(conn)), conn, out}
}

func dialFloodPeer(t *testing.T, address string) *floodPeer {
	f := newFloodPeer(dialRaw(t, address).send(http2.ClientPreface))
	_ = f.WriteSettings()
	return f
}

// floodBlock takes name, value, name, value.
func floodBlock(pairs ...string) []byte {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for pair := range slices.Chunk(pairs, 2) {
		_ = encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1]})
	}
	return block.Bytes()
}

func floodRequest(pairs ...string) []byte {
	return floodBlock(append([]string{":method", "POST", ":scheme", "http", ":authority", "a", ":path", "/hang"}, pairs...)...)
}

func (f *floodPeer) headers(id uint32, block []byte, endStream bool) error {
	return f.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block, EndHeaders: true, EndStream: endStream})
}

// flood calls step until the proxy has had enough, and returns its GOAWAY. It reads all that it is sent.
func (f *floodPeer) flood(step func(f *floodPeer, i uint32) error) (goAway string) {
	const mostSteps = 200_000
	var stopped atomic.Bool
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		for i := uint32(0); i < mostSteps && !stopped.Load(); i++ {
			if step(f, i) != nil {
				return
			}
		}
		_ = f.out.Flush()
	}()
	defer func() {
		stopped.Store(true)
		_ = f.conn.Close()
		<-sent
	}()
	for {
		frame, err := f.ReadFrame()
		if err != nil {
			return err.Error()
		}
		if last, ok := frame.(*http2.GoAwayFrame); ok {
			return fmt.Sprintf("%v: %s", last.ErrCode, last.DebugData())
		}
	}
}
