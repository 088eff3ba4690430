package controlplane

import (
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/grpc/keepalive"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane/grpcconn"
)

type channelArg = corev3.GrpcService_GoogleGrpc_ChannelArgs_Value

// channelArgs are those of gRPC's channel arguments that are honoured.
type channelArgs struct {
	authority, serverName, userAgent string
	keepalive                        keepalive.ClientParameters
	maxReceive, maxSend              int
}

func compileChannelArgs(s compile.Scope, cfg map[string]*channelArg) channelArgs {
	args := channelArgs{maxReceive: grpcconn.DefaultMaxMessageSize, maxSend: math.MaxInt32}
	for _, name := range slices.Sorted(maps.Keys(cfg)) {
		args.set(s.Key(name), name, cfg[name])
	}
	return args
}

func (a *channelArgs) set(s compile.Scope, name string, value *channelArg) {
	switch name {
	case "grpc.default_authority":
		a.authority = hostArg(s, value)
	case "grpc.ssl_target_name_override":
		a.serverName = hostArg(s, value)
	case "grpc.primary_user_agent", "grpc.secondary_user_agent":
		if text := value.GetStringValue(); text == "" || !isPrintable(text) {
			s.Fail("this is not a user agent", "give a string_value in printable ASCII")
		}
		a.userAgent = strings.TrimSpace(a.userAgent + " " + value.GetStringValue())
	case "grpc.keepalive_time_ms":
		const shortest = 10 * time.Second
		if a.keepalive.Time = durationArg(s, value); a.keepalive.Time < shortest {
			s.Warn("pings are at least 10 s apart")
			a.keepalive.Time = shortest
		}
	case "grpc.keepalive_timeout_ms":
		a.keepalive.Timeout = durationArg(s, value)
	case "grpc.max_receive_message_length":
		a.maxReceive = sizeArg(s, value)
	case "grpc.max_send_message_length":
		a.maxSend = sizeArg(s, value)
	case "grpc.initial_reconnect_backoff_ms", "grpc.min_reconnect_backoff_ms", "grpc.max_reconnect_backoff_ms", "grpc.enable_retries",
		"grpc.keepalive_permit_without_calls", "grpc.client_idle_timeout_ms", "grpc.use_local_subchannel_pool",
		"grpc.dns_min_time_between_resolutions_ms":
		s.Harmless("the proxy itself decides when connections are made and closed")
	case "grpc.http2.max_pings_without_data", "grpc.http2.min_time_between_pings_ms", "grpc.http2.min_ping_interval_without_data_ms",
		"grpc.http2.max_ping_strikes", "grpc.http2.bdp_probe", "grpc.http2.lookahead_bytes", "grpc.http2.write_buffer_size",
		"grpc.http2.max_frame_size", "grpc.enable_channelz":
		s.Harmless("it tunes another implementation of gRPC")
	case "grpc.enable_http_proxy":
		if intArg(s, value, 0) != 0 {
			s.Fail("google_grpc never goes through a proxy", "remove it, or set it to 0")
		}
	default:
		s.Fail("this channel argument is not supported", "remove it, or use envoy_grpc and configure its cluster")
	}
}

func hostArg(s compile.Scope, value *channelArg) string {
	host := value.GetStringValue()
	if host == "" || !httpguts.ValidHostHeader(host) {
		s.Fail("this is not a host name", "give a string_value such as xds.example.com")
	}
	return host
}

func intArg(s compile.Scope, value *channelArg, least int64) int64 {
	number, ok := value.GetValueSpecifier().(*corev3.GrpcService_GoogleGrpc_ChannelArgs_Value_IntValue)
	if !ok || number.IntValue < least {
		s.Failf("give an int_value", "this is not a number of at least %d", least)
		return least
	}
	return min(number.IntValue, math.MaxInt32)
}

func durationArg(s compile.Scope, value *channelArg) time.Duration {
	return time.Duration(intArg(s, value, 1)) * time.Millisecond
}

func sizeArg(s compile.Scope, value *channelArg) int {
	const unlimited = -1
	if size := intArg(s, value, unlimited); size != unlimited {
		return int(size)
	}
	return math.MaxInt32
}
