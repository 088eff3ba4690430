package accesslog

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	servicev3 "github.com/envoyproxy/go-control-plane/envoy/service/accesslog/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

// collector is a cluster with an access log service behind it.
type collector struct {
	mu                      sync.Mutex
	down, stalled, refusing bool
	// calls holds the messages of each call.
	calls [][]*servicev3.StreamAccessLogsMessage
	// perCall, if positive, is the number of messages after which a call breaks.
	perCall int
}

func (*collector) RequireStatic(s compile.Scope, _ string) { s.Fail("it has not come yet", "wait") }
func (*collector) Expect(compile.Scope, string)            {}
func (*collector) Credentials(string) []compile.Credential { return nil }
func (c *collector) Handler(string) message.Handler        { return c }

func (c *collector) set(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
}

func (c *collector) RoundTrip(req *message.Request) (*message.Response, error) {
	var down, stalled, refusing bool
	var call int
	c.set(func() { down, stalled, refusing = c.down, c.stalled, c.refusing })
	if refusing {
		resp := message.NewResponse(200)
		resp.Header.Add("grpc-status", "16")
		return resp, nil
	}
	if down {
		return nil, message.ErrNoHealthyUpstream
	}
	if stalled {
		<-req.Context().Done()
		return nil, context.Canceled
	}
	c.set(func() { call, c.calls = len(c.calls), append(c.calls, nil) })
	for body, n := message.BodyReader(req.Body), 0; c.perCall == 0 || n < c.perCall; n++ {
		var prefix [5]byte
		if _, err := io.ReadFull(body, prefix[:]); err != nil {
			resp := message.NewResponse(200)
			resp.Header.Add("grpc-status", "0")
			return resp, nil
		}
		payload, msg := make([]byte, binary.BigEndian.Uint32(prefix[1:])), &servicev3.StreamAccessLogsMessage{}
		_, err := io.ReadFull(body, payload)
		if err := errors.Join(err, proto.Unmarshal(payload, msg)); err != nil {
			return nil, err
		}
		c.set(func() { c.calls[call] = append(c.calls[call], msg) })
	}
	return nil, io.ErrUnexpectedEOF
}

// want compares each call, written as its messages with "|" between them.
func (c *collector) want(t *testing.T, want ...string) {
	t.Helper()
	synctest.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	var got []string
	for _, call := range c.calls {
		var messages []string
		for _, msg := range call {
			var words []string
			if id := msg.GetIdentifier(); id != nil {
				words = append(words, id.GetNode().GetId()+":"+id.GetLogName())
			}
			for _, e := range msg.GetHttpLogs().GetLogEntry() {
				words = append(words, e.GetRequest().GetPath())
			}
			for _, e := range msg.GetTcpLogs().GetLogEntry() {
				words = append(words, e.GetCommonProperties().GetAccessLogType().String())
			}
			messages = append(messages, strings.Join(words, " "))
		}
		got = append(got, strings.Join(messages, "|"))
	}
	if !slices.Equal(got, want) {
		t.Errorf("calls = %q, want %q", got, want)
	}
}

func inBubble(t *testing.T, test func(*testing.T, *fixture, *collector)) {
	synctest.Test(t, func(t *testing.T) {
		f, c := newFixture(t, nil), &collector{}
		f.UseGRPC(controlplane.NewCalloutDialer(c, nil, nil), &corev3.Node{Id: "node"})
		test(t, f, c)
	})
}

func common(name, fields string) string {
	return fmt.Sprintf(`common_config {log_name: %q grpc_service {envoy_grpc {cluster_name: "als"}} %s}`, name, fields)
}

func toService(name, fields string) string {
	return typed("grpc.v3.HttpGrpcAccessLogConfig", common(name, fields))
}

const atOnce = "buffer_size_bytes {}"

func (f *fixture) wantCounts(written, dropped uint64) {
	f.t.Helper()
	scope := f.stats.Root().Sub("access_logs.grpc_access_log")
	if w, d := scope.Counter("logs_written").Value(), scope.Counter("logs_dropped").Value(); w != written || d != dropped {
		f.t.Errorf("%d written and %d dropped, want %d and %d", w, d, written, dropped)
	}
}

func TestEntriesGatherUntilTheIntervalOrTheSize(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture, c *collector) {
		loggers, _ := f.start(toService("a", "buffer_flush_interval {seconds: 5} buffer_size_bytes {value: 1000}"))
		loggers.Log(entry("/1"))
		time.Sleep(4 * time.Second)
		loggers.Log(entry("/2"))
		c.want(t)
		time.Sleep(time.Second)
		c.want(t, "node:a /1 /2")

		long := "/" + strings.Repeat("x", 1000)
		loggers.Log(entry(long))
		c.want(t, "node:a /1 /2|"+long)
		loggers.Log(entry("/last"))
		f.Close()
		c.want(t, "node:a /1 /2|"+long+"|/last")
		f.wantCounts(4, 0)
	})
}

func TestStreamsAreSharedByNameAndKind(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture, c *collector) {
		old, oldResource := f.start(toService("a", ""))
		successor, successorResource := f.start(toService("a", atOnce))
		old.Log(entry("/old"))
		oldResource.Release()
		successor.Log(entry("/new"))
		c.want(t, "node:a /old /new")

		other, _ := f.start(toService("b", atOnce))
		other.Log(entry("/other"))
		synctest.Wait()
		tcp, _ := f.start(typed("grpc.v3.TcpGrpcAccessLogConfig", common("a", atOnce)))
		tcp.Log(format.Input{Info: &message.Info{}})
		c.want(t, "node:a /old /new", "node:b /other", "node:a TcpConnectionEnd")

		successorResource.Release()
		successor.Log(entry("/too-late"))
		f.wantCounts(4, 1)
	})
}

func TestEntriesWaitForAServerAndEachCallIsIdentified(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture, c *collector) {
		c.down, c.perCall = true, 1
		loggers, _ := f.start(toService("a", atOnce))
		loggers.Log(entry("/1"))
		c.want(t)
		f.wantCounts(0, 0)
		c.set(func() { c.down = false })
		time.Sleep(time.Minute)
		loggers.Log(entry("/2"))
		time.Sleep(time.Minute)
		c.want(t, "node:a /1", "node:a /2")
		f.wantCounts(2, 0)
		if text := f.warnings.String(); text != "" {
			t.Errorf("a short outage was logged: %s", text)
		}
	})
}

func TestALongOutageLosesEntriesAndWarnsOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture, c *collector) {
		c.down = true
		loggers, _ := f.start(toService("a", atOnce))
		for range 2 {
			loggers.Log(entry("/"))
			time.Sleep(5 * time.Minute)
		}
		f.wantCounts(0, 2)
		if text := f.warnings.String(); strings.Count(text, "level="+slog.LevelWarn.String()) != 1 {
			t.Errorf("log = %q, want one warning", text)
		}
	})
}

func TestARefusalIsAWarningAndNoLockOut(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture, c *collector) {
		c.refusing = true
		loggers, _ := f.start(toService("a", atOnce))
		loggers.Log(entry("/"))
		time.Sleep(5 * time.Minute)
		if text := f.warnings.String(); strings.Count(text, "level=") != 1 || !strings.Contains(text, "refuses the call") {
			t.Errorf("log = %q, want only a warning of the refusal", text)
		}
	})
}

func TestABacklogIsBoundedAndSentInParts(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture, c *collector) {
		c.down = true
		loggers, _ := f.start(toService("a", atOnce))
		loggers.Log(entry("/"))
		synctest.Wait()
		for range 100 {
			loggers.Log(entry(strings.Repeat("x", 100<<10)))
		}
		c.set(func() { c.down = false })
		f.Close()
		f.wantCounts(41, 60)
		for _, msg := range c.calls[0] {
			if size := proto.Size(msg); size > 2*maxMessage {
				t.Errorf("a message has %d bytes", size)
			}
		}
	})
}

func TestCloseGivesUpOnAStalledServer(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture, c *collector) {
		c.stalled = true
		loggers, resource := f.start(toService("a", atOnce))
		if len(resource.Gates()) > 0 {
			t.Error("readiness waits for the log")
		}
		loggers.Log(entry("/"))
		synctest.Wait()
		start := time.Now()
		if f.Close(); time.Since(start) != closeTimeout {
			t.Errorf("Close took %v, want %v", time.Since(start), closeTimeout)
		}
		f.wantCounts(0, 1)
	})
}

func TestRuntimeFilterSamplesByRequestID(t *testing.T) {
	f := newFixture(t, nil)
	loggers, _ := f.start(`filter {runtime_filter {runtime_key: "k" percent_sampled {numerator: 16}}} ` + toStdout(pathLine))
	for _, id := range []string{"0000000f-a", "00000010-a", "00000064-a"} {
		in := entry(id)
		in.Request.Header.Add("x-request-id", id)
		loggers.Log(in)
	}
	f.Close()
	if got, want := f.stdout.String(), "0000000f-a\n00000064-a\n"; got != want {
		t.Errorf("logged %q, want %q", got, want)
	}
}
