package http2

import (
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

func times(n int, send func(i uint32)) {
	for i := range uint32(n) {
		send(i)
	}
}

func TestServerEndsConnection(t *testing.T) {
	const calm, protocol = http2.ErrCodeEnhanceYourCalm, http2.ErrCodeProtocol
	unfinished := func(c *rawClient) {
		_ = c.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: c.encode(request("GET")...)})
	}
	for name, tt := range map[string]struct {
		send   func(c *rawClient)
		code   http2.ErrCode
		reason string
	}{
		"even stream":  {func(c *rawClient) { c.get(2) }, protocol, "may not open"},
		"lower stream": {func(c *rawClient) { c.get(5); c.get(3) }, http2.ErrCodeStreamClosed, "closed stream"},
		"idle DATA":    {func(c *rawClient) { c.data(1, true, "a") }, protocol, "idle"},
		"idle reset":   {func(c *rawClient) { c.cancel(1) }, protocol, "idle"},
		"large frame":  {func(c *rawClient) { c.post(1); c.data(1, true, strings.Repeat("a", maxFrameSize+1)) }, http2.ErrCodeFrameSize, "too large"},
		"long padding": {func(c *rawClient) { _ = c.WriteRawFrame(http2.FrameData, http2.FlagDataPadded, 1, []byte{1}) }, protocol, "padding"},
		"bad index": {func(c *rawClient) {
			_ = c.WriteRawFrame(http2.FrameHeaders, http2.FlagHeadersEndHeaders, 1, []byte{0xfe})
		}, http2.ErrCodeCompression, "decoded"},
		"bad setting":   {func(c *rawClient) { c.set(http2.SettingMaxFrameSize, 1) }, protocol, "MAX_FRAME_SIZE"},
		"push":          {func(c *rawClient) { _ = c.WritePushPromise(http2.PushPromiseParam{StreamID: 1, PromiseID: 2}) }, protocol, "PUSH_PROMISE"},
		"large window":  {func(c *rawClient) { _ = c.WriteWindowUpdate(0, maxWindow) }, http2.ErrCodeFlowControl, "window"},
		"broken block":  {func(c *rawClient) { unfinished(c); c.data(1, true, "a") }, protocol, "CONTINUATION"},
		"empty DATA":    {func(c *rawClient) { c.post(1); c.data(1, false, ""); c.data(1, false, "") }, calm, "empty"},
		"many settings": {func(c *rawClient) { _ = c.WriteSettings(make([]http2.Setting, 100)...) }, calm, "settings"},
		"WINDOW_UPDATE": {func(c *rawClient) { times(6, func(uint32) { _ = c.WriteWindowUpdate(0, 1) }) }, calm, "WINDOW_UPDATE"},
		"PRIORITY":      {func(c *rawClient) { times(101, func(uint32) { _ = c.WritePriority(1, http2.PriorityParam{}) }) }, calm, "PRIORITY"},
		"rapid resets":  {func(c *rawClient) { times(1100, func(i uint32) { c.get(2*i + 1); c.cancel(2*i + 1); synctest.Wait() }) }, calm, "resets"},
		"provoked reset": {func(c *rawClient) {
			times(1100, func(i uint32) { c.get(2*i + 1); c.data(2*i+1, true, "a"); synctest.Wait() })
		}, calm, "resets"},
		"small CONTINUATION": {func(c *rawClient) {
			unfinished(c)
			times(200, func(uint32) { _ = c.WriteContinuation(1, false, []byte{0x82}) })
		}, calm, "CONTINUATION"},
		"large CONTINUATION": {func(c *rawClient) {
			unfinished(c)
			times(30, func(uint32) { _ = c.WriteContinuation(1, false, make([]byte, maxFrameSize)) })
		}, calm, "CONTINUATION"},
	} {
		bubble(t, name, func(t *testing.T) {
			c := dial(t, hang, maxStreams(10))
			tt.send(c)
			if reason := string(c.wantGoAway(tt.code).data); !strings.Contains(reason, tt.reason) {
				t.Errorf("reason = %q, want it to mention %q", reason, tt.reason)
			}
			pass(time.Second)
			if received(t, c.served) == nil {
				t.Error("Serve returned no error")
			}
		})
	}
}

func TestServerNeedsPreface(t *testing.T) {
	for name, opening := range map[string]string{
		"HTTP/1":      "/ HTTP/1.1\r\nhost: example.test\r\n\r\n",
		"no SETTINGS": Preface[4:] + "\x00\x00\x00\x04\x01\x00\x00\x00\x00",
	} {
		bubble(t, name, func(t *testing.T) {
			c := dialSilently(t, hello)
			c.listen()
			c.raw(opening)
			c.wantGoAway(http2.ErrCodeProtocol)
		})
	}
}

func TestServerBoundsWhatPeerDoesNotRead(t *testing.T) {
	for want, send := range map[string]func(c *rawClient, i uint32){
		"unread control frames": func(c *rawClient, _ uint32) { _ = c.WritePing(false, [8]byte{}) },
		"unread frames":         func(c *rawClient, i uint32) { c.get(2*i + 1) },
	} {
		bubble(t, want, func(t *testing.T) {
			c := dialSilently(t, swallow, func(o *codec.Options) {
				o.HTTP2.MaxOutboundControlFrames, o.HTTP2.MaxOutboundFrames = 20, 40
			})
			c.greet()
			times(50, func(i uint32) { send(c, i); synctest.Wait() })
			if err := received(t, c.served); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("Serve = %v, want %q", err, want)
			}
		})
	}
}

func TestServerToleratesOrdinaryCancelling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := dial(t, hang, maxStreams(10))
		times(3000, func(i uint32) {
			c.get(2*i + 1)
			pass(20 * time.Millisecond)
			c.cancel(2*i + 1)
		})
		c.none(http2.FrameGoAway, 0)
	})
}

func TestServerLimitsStreams(t *testing.T) {
	bubble(t, "open", func(t *testing.T) {
		c := dial(t, hang, maxStreams(2))
		equal(t, "advertised", c.settings[http2.SettingMaxConcurrentStreams], 2)
		times(3, func(i uint32) { c.get(2*i + 1) })
		c.none(http2.FrameRSTStream, 3)
		c.wantReset(5, http2.ErrCodeRefusedStream)
	})
	bubble(t, "reset but still running", func(t *testing.T) {
		var started atomic.Int32
		release := make(chan struct{})
		c := dial(t, func(req *message.Request) (*message.Response, error) {
			started.Add(1)
			<-release
			return hello(req)
		}, maxStreams(2))
		c.get(1)
		c.cancel(1)
		c.get(3)
		c.cancel(3)
		c.get(5)
		times(100, func(i uint32) { c.get(2*i + 7); c.cancel(2*i + 7) })
		c.wantReset(205, http2.ErrCodeRefusedStream)
		equal(t, "handlers", started.Load(), 2)
		close(release)
		c.wantStatus(5, "200")
	})
}

func TestHPACKTableSize(t *testing.T) {
	bubble(t, "ours", func(t *testing.T) {
		c := dial(t, hello, func(o *codec.Options) { o.HTTP2.HPACKTableSize = 0 })
		c.get(1)
		c.wantStatus(1, "200")
		c.get(3) // It refers to an entry that we need not have kept.
		c.wantGoAway(http2.ErrCodeCompression)
	})
	bubble(t, "theirs", func(t *testing.T) {
		c := dial(t, func(*message.Request) (*message.Response, error) { return respond(418, nil) })
		c.set(http2.SettingHeaderTableSize, 0)
		times(3, func(i uint32) { c.get(2*i + 1); synctest.Wait() })
		if size := c.wantStatus(5, "418").Length; size < 3 {
			t.Errorf("the status took %d bytes, so it was indexed", size)
		}
	})
}

// A client may have more streams than the allowance for frames that carry no message.
func TestEndingAnOpenStreamIsNotChatter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := dial(t, hang)
		times(100, func(i uint32) { c.get(2*i + 1) })
		pass(2 * codec.PrematureAge)
		times(9950, func(uint32) { _ = c.WritePing(true, [8]byte{}) })
		times(100, func(i uint32) { c.cancel(2*i + 1) })
		c.none(http2.FrameGoAway, 0)
		times(60, func(i uint32) { c.cancel(2*i + 1) })
		c.wantGoAway(http2.ErrCodeEnhanceYourCalm)
		pass(time.Second)
	})
}

func TestServerToleratesOrdinaryPings(t *testing.T) {
	bubble(t, "spread out", func(t *testing.T) {
		c := dial(t, hello)
		times(24, func(uint32) {
			times(500, func(uint32) { _ = c.WritePing(true, [8]byte{}) })
			pass(time.Second)
		})
		c.none(http2.FrameGoAway, 0)
	})
	bubble(t, "among requests", func(t *testing.T) {
		c := dial(t, hello)
		times(1500, func(i uint32) {
			c.get(2*i + 1)
			times(7, func(uint32) { _ = c.WritePing(true, [8]byte{}) })
			c.wantStatus(2*i+1, "200")
		})
		c.none(http2.FrameGoAway, 0)
	})
}
