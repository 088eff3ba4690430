package codec

import (
	"time"

	"github.com/sendling/sendling/internal/panics"
)

// Options configure either side of a connection, in any protocol. A zero duration,
// or a zero MaxRequests, means no limit. Start from [DefaultOptions].
type Options struct {
	// IdleTimeout closes a connection that has had no request under way for this long.
	IdleTimeout time.Duration
	// MaxDuration and MaxRequests drain the connection.
	MaxDuration time.Duration
	MaxRequests int
	// The limits on each header or trailer block that we receive.
	MaxHeaderCount        int
	MaxRequestHeaderBytes int
	// MaxResponseHeaderBytes is 0 for Envoy's default: 80 KiB in HTTP/1, and 60 KiB otherwise.
	MaxResponseHeaderBytes int

	// RequestHeadersTimeout bounds the time from a request's first byte to the end of
	// its headers. StreamIdleTimeout bounds each pause within them.
	RequestHeadersTimeout, StreamIdleTimeout time.Duration
	// DrainTimeout is the longest that a server waits between its two GOAWAY frames.
	DrainTimeout time.Duration
	// DelayedClose is how long a server waits for the client to close first, so that
	// unread input does not turn our last reply into a TCP reset.
	DelayedClose time.Duration

	// Panics is told of a panic on a goroutine of the codec's. One in a body ends only its stream.
	Panics *panics.Reporter

	HTTP1 HTTP1Options
	HTTP2 HTTP2Options
	HTTP3 HTTP3Options
}

// HTTP1Options are those of Envoy's Http1ProtocolOptions.
type HTTP1Options struct {
	AcceptHTTP10       bool
	DefaultHostFor10   string
	AllowAbsoluteURL   bool
	AllowCustomMethods bool
	// EnableTrailers passes trailers on, which are otherwise read and dropped.
	EnableTrailers bool
	// ProperCase writes names as "Content-Type".
	ProperCase bool
	// SendAbsoluteURL writes requests as to a forward proxy.
	SendAbsoluteURL bool
	// PreserveCase, if not nil, has what we receive keep its spelling on its way to another HTTP/1 peer.
	PreserveCase *PreserveCase
	// IgnoresUpgrade, if not nil, picks the protocols that a client's offer to upgrade is stripped of.
	IgnoresUpgrade func(protocol string) bool
}

// PreserveCase is Envoy's PreserveCaseFormatterConfig.
type PreserveCase struct {
	ForwardReason bool
	// ProperCase is for the names that the peer did not send.
	ProperCase bool
}

// HTTP2Options are those of Envoy's Http2ProtocolOptions.
type HTTP2Options struct {
	HPACKTableSize       uint32
	MaxConcurrentStreams uint32
	// StreamWindow is the most that a stream's receive window grows to.
	StreamWindow     uint32
	ConnectionWindow uint32
	// AllowConnect accepts extended CONNECT, which carries upgrades.
	AllowConnect bool
	// ASCIIValues refuses a field whose value has a byte above 0x7f.
	ASCIIValues bool

	MaxOutboundFrames            uint32
	MaxOutboundControlFrames     uint32
	MaxConsecutiveEmptyFrames    uint32
	MaxPriorityFramesPerStream   uint32
	MaxWindowUpdatesPerDataFrame uint32

	Keepalive Keepalive
}

// HTTP3Options are those of Envoy's Http3ProtocolOptions.
type HTTP3Options struct {
	// AllowConnect and ASCIIValues are as in HTTP/2.
	AllowConnect, ASCIIValues bool
	// QUIC is for clients. A server's comes from its listener, before a filter chain is chosen.
	QUIC QUICOptions
}

// QUICOptions are those of Envoy's QuicProtocolOptions.
type QUICOptions struct {
	MaxStreams uint32
	// StreamWindow is the most that a stream's receive window grows to.
	StreamWindow, ConnectionWindow uint64
	// IdleTimeout ends a connection from whose peer nothing is heard. A client's dial bounds its own handshake.
	IdleTimeout, HandshakeTimeout time.Duration
	// Keepalive is the time between PINGs, or zero for none.
	Keepalive time.Duration
}

// Keepalive is Envoy's connection_keepalive. It is off if Timeout is zero.
type Keepalive struct {
	// Interval between PINGs, each lengthened by up to Jitter, a fraction of it.
	Interval time.Duration
	Jitter   float64
	// Timeout closes the connection if a PING goes unanswered.
	Timeout time.Duration
	// IdleInterval has a client send a PING with the first request after so long a pause.
	IdleInterval time.Duration
}

// DefaultOptions returns Envoy's defaults.
func DefaultOptions() Options {
	return Options{
		IdleTimeout:           time.Hour,
		MaxHeaderCount:        100,
		MaxRequestHeaderBytes: 60 << 10,
		StreamIdleTimeout:     5 * time.Minute,
		DrainTimeout:          5 * time.Second,
		DelayedClose:          time.Second,
		HTTP1:                 HTTP1Options{AllowAbsoluteURL: true},
		HTTP2: HTTP2Options{
			HPACKTableSize:               4096,
			MaxConcurrentStreams:         1024,
			StreamWindow:                 16 << 20,
			ConnectionWindow:             24 << 20,
			MaxOutboundFrames:            10000,
			MaxOutboundControlFrames:     1000,
			MaxConsecutiveEmptyFrames:    1,
			MaxPriorityFramesPerStream:   100,
			MaxWindowUpdatesPerDataFrame: 10,
		},
		HTTP3: HTTP3Options{
			ASCIIValues: true,
			QUIC: QUICOptions{
				MaxStreams:       100,
				StreamWindow:     16 << 20,
				ConnectionWindow: 24 << 20,
				IdleTimeout:      10 * time.Minute,
				Keepalive:        15 * time.Second,
			},
		},
	}
}
