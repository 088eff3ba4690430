package filters

import (
	"github.com/sendling/sendling/filters/http/statefulsession"
	"github.com/sendling/sendling/internal/extension"
)

func balancingList() []extension.Extension {
	return []extension.Extension{statefulsession.Extension()}
}
