package main

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strconv"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/sendling/sendling/cmd/sendling/internal/meshmode"
	"github.com/sendling/sendling/proxy"
)

const jsonLogFormat = `{"time":"%Y-%m-%dT%T.%f%z","level":"%l","scope":"%n","message":"%j"}`

type meshCommand struct {
	*commandLine
	role           meshmode.Role
	printBootstrap bool
}

func newMeshCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "mesh",
		Short: "Join an Istio mesh, in place of ztunnel, a gateway or a waypoint",
		Long: `Join an Istio mesh, in place of ztunnel in dedicated mode, a gateway or a waypoint.

It reads ztunnel's environment variables (docs/reference/mesh-settings.md), or pilot-agent's
(docs/reference/istio.md). An address is IP:PORT, :PORT or off.`,
		Example: `  PROXY_WORKLOAD_INFO=shop/vm-0/web XDS_ADDRESS=istiod.istio-system.svc:15012 CA_ADDRESS=istiod.istio-system.svc:15012 \
    XDS_ROOT_CA=root.pem CA_ROOT_CA=root.pem AUTH_TOKEN=./token SENDLING_STATE_DIR=state sendling mesh
  sendling mesh --role gateway    # in a gateway's Pod`,
		Args: cobra.NoArgs,
	}
	flags, envoys := cmd.Flags(), pflag.NewFlagSet("", pflag.ContinueOnError)
	m := &meshCommand{commandLine: declareFlags(envoys), role: meshmode.Ztunnel}
	flags.SortFlags = false
	flags.Var(&m.role, "role", "ztunnel, gateway or waypoint")
	flags.BoolVar(&m.printBootstrap, "print-bootstrap", false, "print the bootstrap that the environment stands for, check it and exit")
	for _, port := range meshmode.Ports() {
		flags.String(port.Flag(), "", fmt.Sprintf("the `address` for %s (or $%s)", port.Use, port.Variable()))
	}
	for _, name := range []string{"log-level", "component-log-level", "log-path", "log-format", "concurrency", "admin-address-path", "stats-tag"} {
		flags.AddFlag(envoys.Lookup(name))
	}
	cmd.RunE = m.run
	return cmd
}

func (m *meshCommand) run(cmd *cobra.Command, _ []string) error {
	flags := cmd.Flags()
	host := meshmode.Host{Role: m.role, Environ: os.Environ(), Addresses: make(map[string]string), IPv6: hasIPv6(), Cores: runtime.GOMAXPROCS(0)}
	if m.role != meshmode.Ztunnel {
		host.IPs = hostIPs()
	}
	for _, port := range meshmode.Ports() {
		host.Addresses[port.Name] = flags.Lookup(port.Flag()).Value.String()
	}
	plan, err := meshmode.Compile(host)
	if err != nil {
		return err
	}
	if plan.JSONLog && !flags.Changed("log-format") {
		m.LogFormat = jsonLogFormat
	}
	if plan.Concurrency > 0 && !flags.Changed("concurrency") {
		if err := flags.Set("concurrency", strconv.Itoa(plan.Concurrency)); err != nil {
			return err
		}
	}
	m.ConfigYaml, m.drainStrategy = plan.Bootstrap, "immediate"
	if err := m.resolve(); err != nil {
		return err
	}
	m.DrainTime, m.shutdownGrace = durationpb.New(plan.DrainTime), plan.ShutdownGrace
	log, err := m.openLog()
	if err != nil {
		return err
	}
	for _, note := range plan.Notes {
		log.Warn(note)
	}
	if !m.printBootstrap {
		return plan.Explain(m.runBootstrap(cmd, log))
	}
	fmt.Print(plan.Bootstrap)
	bootstrap, err := m.readBootstrap()
	if err == nil {
		err = proxy.Validate(bootstrap, m.proxyOptions(log)...)
	}
	return plan.Explain(err)
}

func hasIPv6() bool {
	probe, err := net.ListenPacket("udp6", "[::1]:0")
	return err == nil && probe.Close() == nil
}

// hostIPs leaves out loopback, and returns none if the system will not tell.
func hostIPs() (all []netip.Addr) {
	devices, _ := net.Interfaces()
	for _, device := range devices {
		if device.Flags&(net.FlagUp|net.FlagLoopback) != net.FlagUp {
			continue
		}
		addresses, _ := device.Addrs()
		for _, address := range addresses {
			if prefix, err := netip.ParsePrefix(address.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
				all = append(all, prefix.Addr())
			}
		}
	}
	return all
}
