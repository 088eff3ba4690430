package filters

import (
	"github.com/sendling/sendling/filters/listener/listenerratelimit"
	"github.com/sendling/sendling/filters/listener/proxyprotocol"
	"github.com/sendling/sendling/filters/network/connectionlimit"
	"github.com/sendling/sendling/filters/network/connectionratelimit"
	"github.com/sendling/sendling/filters/network/directresponse"
	"github.com/sendling/sendling/filters/network/echo"
	"github.com/sendling/sendling/filters/network/snicluster"
	"github.com/sendling/sendling/filters/udp/udpproxy"
	"github.com/sendling/sendling/internal/extension"
)

func connectionsList() []extension.Extension {
	return []extension.Extension{
		proxyprotocol.Extension(), listenerratelimit.Extension(), udpproxy.Extension(),
		connectionlimit.Extension(), connectionratelimit.Extension(), directresponse.Extension(), echo.Extension(), snicluster.Extension(),
	}
}
