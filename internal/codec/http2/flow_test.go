package http2

import (
	"io"
	"strings"
	"testing"
	"testing/synctest"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

func TestUnreadStreamsStallNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := dial(t, func(req *message.Request) (*message.Response, error) {
			if req.Method == "POST" {
				return hang(req)
			}
			return swallow(req)
		}, func(o *codec.Options) { o.HTTP2.ConnectionWindow = defaultWindow })
		equal(t, "first window", c.settings[http2.SettingInitialWindowSize], firstWindow)
		times(5, func(i uint32) {
			c.post(2*i + 1)
			c.fill(2*i+1, firstWindow)
			equal(t, "stream credit", c.credit(2*i+1), 0)
		})
		equal(t, "connection credit", c.credit(0), 5*firstWindow)
		c.headers(11, false, request("PUT")...)
		c.data(11, true, "small")
		c.wantStatus(11, "200")
		c.data(1, false, "x")
		c.wantReset(1, http2.ErrCodeFlowControl)
	})
}

// upload spends a stream's whole window in each of some rounds, and returns the last window.
func upload(c *rawClient, id uint32, window, rounds int) int {
	for range rounds {
		for sent := 0; sent < window; sent += firstWindow {
			c.fill(id, min(window-sent, firstWindow))
			synctest.Wait()
		}
		window = c.credit(id)
	}
	return window
}

func TestReceiveWindowGrowth(t *testing.T) {
	bubble(t, "up to the configured size", func(t *testing.T) {
		c := dial(t, swallow, func(o *codec.Options) { o.HTTP2.StreamWindow = 1 << 20 })
		c.post(1)
		if window := upload(c, 1, firstWindow, 6); window <= 1<<19 || window > 1<<20 {
			t.Errorf("window = %d, want about 1 MiB", window)
		}
	})
	bubble(t, "within the budget, which is given back", func(t *testing.T) {
		c := dial(t, swallow)
		grown := 0
		times(6, func(i uint32) {
			c.post(2*i + 1)
			grown += upload(c, 2*i+1, firstWindow, 6) - firstWindow
		})
		if grown < growthBudget/2 || grown > growthBudget {
			t.Errorf("windows grew by %d, want most of %d", grown, growthBudget)
		}
		times(3, func(i uint32) { c.cancel(4*i + 1); c.data(4*i+3, true, "") })
		synctest.Wait()
		s := c.server.(*server)
		s.mu.Lock()
		defer s.mu.Unlock()
		equal(t, "budget", s.flow.growthLeft, growthBudget)
	})
	bubble(t, "undone for a slow stream", func(t *testing.T) {
		c := dial(t, swallow)
		c.post(1)
		window := upload(c, 1, firstWindow, 2)
		if window <= firstWindow {
			t.Fatalf("window = %d, want growth", window)
		}
		for range 400 {
			c.fill(1, maxFrameSize)
			window += c.credit(1) - maxFrameSize
			pass(briskLap)
		}
		if window > firstWindow {
			t.Errorf("window = %d, want at most %d", window, firstWindow)
		}
	})
}

func TestSmallFramesShareChunks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := accept(t)
		done := s.get()
		s.headers(1, false, ":status", "200")
		resp := response(t, done)
		defer resp.Close()
		times(5000, func(i uint32) { s.data(1, i == 4999, "abc") })
		synctest.Wait()
		var chunks []string
		for err := error(nil); err == nil; {
			var chunk []byte
			chunk, err = resp.Body.Next()
			chunks = append(chunks, string(chunk))
		}
		equal(t, "chunks", len(chunks), 2)
		equal(t, "intact", strings.Join(chunks, "") == strings.Repeat("abc", 5000), true)
	})
}

func TestSenderKeepsToWindows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := dial(t, func(*message.Request) (*message.Response, error) {
			return respond(200, message.BytesBody(make([]byte, 1<<20)))
		})
		sent := func(id uint32) int {
			body, _ := c.body(id)
			return len(body)
		}
		c.set(http2.SettingInitialWindowSize, 10)
		c.get(1)
		equal(t, "first window", sent(1), 10)
		c.set(http2.SettingInitialWindowSize, 5)
		_ = c.WriteWindowUpdate(1, 7)
		equal(t, "after a negative window", sent(1), 2)
		c.set(http2.SettingInitialWindowSize, 1<<20)
		equal(t, "connection's window", sent(1), defaultWindow-12)

		c.get(3)
		c.wantStatus(3, "200")
		_ = c.WriteWindowUpdate(0, 8*maxFrameSize)
		if first, second := sent(1), sent(3); first+second != 8*maxFrameSize || min(first, second) < maxFrameSize {
			t.Errorf("two streams shared %d bytes as %d and %d", 8*maxFrameSize, first, second)
		}
	})
}

func TestSenderWaitsForSlowPeer(t *testing.T) {
	for name, chunk := range map[string]string{"tiny writes": "x", "large writes": strings.Repeat("x", 100<<10)} {
		bubble(t, name, func(t *testing.T) {
			count := min(12000, 4<<20/len(chunk))
			body := &feed{chunks: make(chan string, count)}
			times(count, func(uint32) { body.chunks <- chunk })
			c := dialSilently(t, func(*message.Request) (*message.Response, error) { return respond(200, body.endWith(io.EOF)) })
			c.greet()
			c.set(http2.SettingInitialWindowSize, 1<<30)
			_ = c.WriteWindowUpdate(0, 1<<30)
			c.get(1)
			synctest.Wait()
			_ = c.WritePing(false, [8]byte{})
			if taken := (count - len(body.chunks) - 1) * len(chunk); taken > 2*dataBacklog || len(body.chunks) == 0 {
				t.Errorf("%d bytes were queued for a peer that is not reading", taken)
			}
			c.listen()
			equal(t, "outcome", c.outcome(), outcome{status: 200, sent: int64(count * len(chunk)), ended: true})
			c.none(http2.FrameGoAway, 0)
		})
	}
}
