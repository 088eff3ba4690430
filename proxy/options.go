package proxy

import (
	"cmp"
	"io"
	"log/slog"
	"net"
	"time"

	adminv3 "github.com/envoyproxy/go-control-plane/envoy/admin/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/filters"
	"github.com/sendling/sendling/internal/listener"
	"github.com/sendling/sendling/internal/support"
)

// Option gives a proxy something of the world around it. Without options it logs
// nothing, and sees no environment variables. A nil argument stands for the default.
type Option func(*options)

type options struct {
	registry       *extension.Registry
	listeners      listener.Options
	log            *slog.Logger
	stdout, stderr io.Writer
	lookupEnv      func(name string) (string, bool)
	commandLine    *adminv3.CommandLineOptions
	unknownFields  support.UnknownFieldPolicy
	validating     bool
}

func newOptions(list []Option) options {
	o := options{registry: filters.Registry(), listeners: listener.Options{DrainTime: 10 * time.Minute}}
	for _, option := range list {
		option(&o)
	}
	o.log = cmp.Or(o.log, slog.New(slog.DiscardHandler))
	if o.stdout == nil {
		o.stdout = io.Discard
	}
	if o.stderr == nil {
		o.stderr = io.Discard
	}
	if o.lookupEnv == nil {
		o.lookupEnv = func(string) (string, bool) { return "", false }
	}
	return o
}

// WithLogger receives the proxy's own log.
func WithLogger(log *slog.Logger) Option {
	return func(o *options) { o.log = log }
}

// WithOutput receives the access logs that the configuration sends to standard output and error.
func WithOutput(stdout, stderr io.Writer) Option {
	return func(o *options) { o.stdout, o.stderr = stdout, stderr }
}

// WithEnvironment answers the configuration's references to variables. Pass [os.LookupEnv]
// for those of the process.
func WithEnvironment(lookup func(name string) (string, bool)) Option {
	return func(o *options) { o.lookupEnv = lookup }
}

// WithDrainTime sets how long the connections of a replaced, removed or drained listener may
// stay, which is otherwise ten minutes. Each is asked to close at a random response within that time.
func WithDrainTime(period time.Duration) Option {
	return func(o *options) { o.listeners.DrainTime = max(period, 0) }
}

// WithImmediateDrain asks each draining connection to close at its next response.
func WithImmediateDrain() Option {
	return func(o *options) { o.listeners.DrainAtOnce = true }
}

// WithFreePorts binds a free loopback port in place of each TCP address, for the admin port
// and for every listener, discovered ones too. [Proxy.ListenerAddr] finds them.
func WithFreePorts() Option {
	return func(o *options) { o.listeners.FreePorts = true }
}

// WithListen opens the listeners' sockets in place of [net.Listen], as in another network
// namespace. A listener with socket options then fails to start. The admin port is not affected.
func WithListen(listen func(network, address string) (net.Listener, error)) Option {
	return func(o *options) { o.listeners.Listen = listen }
}

// WithRejectUnknownDynamicFields refuses a discovered resource that has a field newer than
// our protos. Without it, such a field is a warning.
func WithRejectUnknownDynamicFields() Option {
	return func(o *options) { o.unknownFields = support.RejectUnknown }
}

// WithIgnoreUnknownDynamicFields accepts a field newer than our protos without the warning, except
// inside a TLS, RBAC or authentication message. Of this and [WithRejectUnknownDynamicFields],
// the one given last applies.
func WithIgnoreUnknownDynamicFields() Option {
	return func(o *options) { o.unknownFields = support.IgnoreUnknown }
}

// WithCommandLine says how the process was started, for /server_info to show. These fields
// also have an effect, and no others:
//
//   - admin_address_path is given the admin port's address.
//   - stats_tag tags every statistic.
//   - local_address_ip_version chooses the address that stands for this host in x-forwarded-for.
//   - allow_unknown_static_fields allows them in the file of a path_config_source.
func WithCommandLine(commandLine *adminv3.CommandLineOptions) Option {
	return func(o *options) { o.commandLine = proto.CloneOf(commandLine) }
}
